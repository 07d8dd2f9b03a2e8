"""Reads a job's TOML file, whose keys are the arguments of `Client.create_job`."""

import codecs
import inspect
import re
import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Any

from mixfeed import checks
from mixfeed.client import Client
from mixfeed.errors import InvalidArgument

_MOST_BYTES = 2**23
# tomllib needs memory for the square of a key's parts, and Python cannot print a huge number.
_OUTSIZED = re.compile(
    r"""(\.[ \t]*([\w-]+|"([^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){200}|0[xob][0-9a-fA-F_]{3000}"""
)

_JOB_OPTIONS = list(inspect.signature(Client.create_job).parameters)[1:]
DATASET_OPTIONS = [
    option
    for option in inspect.signature(Client.add_dataset).parameters
    if option not in ("self", "name", "progress")
]


def read_job_file(path: str) -> dict[str, Any]:
    """Return the options. Under "datasets" are any arguments for `Client.add_dataset`, by name."""
    options = _parse(path)
    checks.keys(repr(path), options, [*_JOB_OPTIONS, "datasets"])
    datasets = options.get("datasets", {})
    if not isinstance(datasets, dict):
        raise InvalidArgument(f"{path!r}: write each dataset as a table, [datasets.NAME].")
    for name, dataset in datasets.items():
        where = f"Dataset {checks.show(name)} in {path!r}"
        checks.keys(where, dataset if isinstance(dataset, dict) else {}, DATASET_OPTIONS)
        if not isinstance(dataset, dict) or "paths" not in dataset:
            raise InvalidArgument(f'{where} needs paths = ["..."].')
    return options


def _parse(path: str) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InvalidArgument(f"{path!r} cannot be read: {error.strerror}.") from None
    if len(data) > _MOST_BYTES:
        raise InvalidArgument(
            f"{path!r} is over {_MOST_BYTES >> 20} MiB, too large for a job file."
        )
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{path!r} is not UTF-8 at byte {error.start}.") from None
    if outsized := _OUTSIZED.search(text):
        line = text.count("\n", 0, outsized.start()) + 1
        raise InvalidArgument(f"{path!r} has a key or a number that is too long, in line {line}.")
    try:
        return tomllib.loads(text, parse_float=Decimal)
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise InvalidArgument(f"{path!r} is not valid TOML: {error}.") from None
