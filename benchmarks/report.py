"""Prints results in the form that the docs use."""

import itertools
import os
import platform
import statistics


def machine():
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"


def spread(values, digits=0):
    """The median, then the least and the most."""
    figures = statistics.median(values), min(values), max(values)
    return "{} ({} to {})".format(*(f"{figure:,.{digits}f}" for figure in figures))


def table(header, rows):
    print()
    for row in itertools.chain([header, ["---"] + ["--:"] * (len(header) - 1)], rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
