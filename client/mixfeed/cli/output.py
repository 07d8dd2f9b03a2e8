"""Prints tables and JSON. Users' text is shown, never obeyed by the terminal."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_json(value: object) -> None:
    # JSON has no NaN or infinity, but records may: they become strings.
    print(json.dumps(json.loads(to_json(value), parse_constant=str), indent=2))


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


def _plain(value: object) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if isinstance(value, np.ndarray) else str(value)


def _with_text_keys(value: object) -> object:
    if isinstance(value, dict):
        return {str(_plain(key)): _with_text_keys(item) for key, item in value.items()}
    return list(map(_with_text_keys, value)) if isinstance(value, list) else value
