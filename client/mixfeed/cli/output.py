"""Prints tables and JSON. Users' text is shown, never obeyed by the terminal."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_json(value: object) -> None:
    print(json.dumps(_strict(value), indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers are grouped in thousands and aligned on the right."""
    body = list(rows)
    cells = [list(header), *([_cell(value) for value in row] for row in body)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    is_number = [isinstance(value, int | Amount) for value in (body[0] if body else header)]
    for row in cells:
        columns = zip(row, widths, is_number, strict=True)
        line = (cell.rjust(width) if right else cell.ljust(width) for cell, width, right in columns)
        print("  ".join(line).rstrip())


def print_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields))
    for label, value in fields.items():
        if value is not None:
            print(f"{label.ljust(width)}  {_cell(value)}")


class Amount(str):
    """A number that is already written out, with its unit."""


def byte_amount(count: float) -> Amount:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if count < 1024 or unit == "PiB":
            break
        count /= 1024
    return Amount(f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}")


def _cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, but records may."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
