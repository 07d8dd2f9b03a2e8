"""Prints results in the form that the docs use."""

import itertools
import os
import platform
import statistics


def machine():
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"


def spread(values):
    """The median, then the least and the most."""
    return f"{statistics.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def table(header, rows):
    print()
    for row in itertools.chain([header, ["---"] + ["--:"] * (len(header) - 1)], rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
