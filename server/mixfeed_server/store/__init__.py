"""Where datasets and jobs are kept: opaque values behind compare-and-set."""
