"""mixfeed against its peers, in one run. `make bench-peers` runs it."""
