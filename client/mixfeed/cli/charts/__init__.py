"""Stacked charts of a job's mix over its steps."""
