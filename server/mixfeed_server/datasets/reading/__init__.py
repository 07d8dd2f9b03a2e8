"""Reads samples, from files in place or from blocks in the cache."""
