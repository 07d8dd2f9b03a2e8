"""Datasets: finding files, describing them once, and reading samples from them ever after.

Token files and plain JSONL on a disk are read where they lie. All else is cut into blocks, which
are built on demand in worker processes and kept in a bounded cache. A block's digest is recorded
the first time that it is built, so a rebuilt block is the same or an error.
"""
