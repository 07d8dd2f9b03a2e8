"""Prometheus metrics, and the HTTP port that serves them and the probes."""
