"""Prints tables and JSON. Users' text is shown, never obeyed by the terminal."""

import base64
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from mixfeed import checks


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_json(value: object, indent: int | None = 2) -> None:
    # JSON has no NaN or infinity, but records may: they become strings.
    print(json.dumps(json.loads(to_json(value), parse_constant=str), indent=indent))


def to_json(value: object, ensure_ascii: bool = True) -> str:
    """Bytes become base64, and other values that JSON lacks become text."""
    try:
        return json.dumps(value, default=_plain, ensure_ascii=ensure_ascii)
    except TypeError:  # a mapping has keys that JSON cannot have
        return json.dumps(_with_text_keys(value), default=_plain, ensure_ascii=ensure_ascii)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers are grouped in thousands and aligned on the right."""
    body = list(rows)
    cells = [list(header), *([_cell(value) for value in row] for row in body)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    is_number = [
        any(isinstance(value, int | Amount) for value in column)
        for column in zip(header, *body, strict=True)
    ]
    for row in cells:
        columns = zip(row, widths, is_number, strict=True)
        line = (cell.rjust(width) if right else cell.ljust(width) for cell, width, right in columns)
        print("  ".join(line).rstrip())


def print_fields(fields: Mapping[str, object]) -> None:
    """A list takes a line for each item, and None takes none."""
    width = max(map(len, fields))
    for label, value in fields.items():
        for number, line in enumerate(value if isinstance(value, list) else [value]):
            if line is not None:
                print(f"{('' if number else label).ljust(width)}  {_cell(line)}")


class Amount(str):
    """A number that is already written out, with its unit."""


def byte_amount(count: float) -> Amount:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if count < 1024 or unit == "PiB":
            break
        count /= 1024
    return Amount(f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}")


def percentage(share: float) -> Amount:
    """A tiny share is not shown as none at all."""
    return Amount("<0.01%" if 0 < share < 0.0001 else f"{share:.2%}")


def pass_count(passes: float) -> Amount:
    """Only a whole number of passes is shown as one: it decides whether anything repeats."""
    text = f"{passes:,.2f}"
    if text.endswith(".00") and passes % 1:
        return Amount(("<" if passes < round(passes) else ">") + text)
    return Amount(text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def paired(values: Mapping[str, object]) -> str:
    return checks.listed((f"{name}={value}" for name, value in values.items()), " ")


def shortened(text: str, length: int) -> str:
    """Escape first, since that makes it longer."""
    text = printable(text[: length + 1])
    return text if len(text) <= length else text[: length - 3] + "..."


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def _plain(value: object) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if isinstance(value, np.ndarray) else str(value)


def _with_text_keys(value: object) -> object:
    if isinstance(value, dict):
        return {str(_plain(key)): _with_text_keys(item) for key, item in value.items()}
    return list(map(_with_text_keys, value)) if isinstance(value, list) else value
