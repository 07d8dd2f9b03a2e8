"""JSON Lines: one JSON value per line. Only LF ends a line; other line breaks are text."""

import codecs
import itertools
import json
import operator
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from mixfeed.records import decode_json, decode_strict_json
from mixfeed_server.formats import unicode
from mixfeed_server.formats.interface import BadRow, Cut, JsonRows, Options
from mixfeed_server.formats.source import Source

SUFFIXES = (".jsonl", ".ndjson", ".json")

_OBJECT = re.compile(r'\s*\{\s*"([^"\\]|\\.)*"\s*:')


def recognise(source: Source) -> bool:
    return bool(_OBJECT.match(unicode.head_text(source)))


def read(source: Source, options: Options, start: int, stop: int | None) -> Iterator[object]:
    is_plain = unicode.is_plain(source)
    for run in unicode.line_runs(source, start, stop):
        if is_plain and run.number > 1:
            yield Cut(run.start)
        with_line_ends = map(operator.add, map(len, run.lines), itertools.repeat(1))
        starts = list(itertools.accumulate(with_line_ends, initial=run.start))
        records = list(map(bytes.rstrip, run.lines))
        if _are_tidy(records):
            yield JsonRows(records, starts[:-1] if is_plain else None)
            continue
        for number, offset, line in zip(itertools.count(run.number), starts, records):
            # A byte-order mark can open any line of files that were joined together.
            if not (record := line.removeprefix(codecs.BOM_UTF8).lstrip()):
                continue
            if problem := _problem(record):
                yield BadRow(f"line {number} {problem}")
            else:
                yield JsonRows([record], [offset + len(line) - len(record)] if is_plain else None)


def _are_tidy(records: list[bytes]) -> bool:
    """The usual case, checked without a Python loop."""
    with suppress(ValueError, RecursionError):
        deque(map(decode_strict_json, records), maxlen=0)
        return list(map(bytes.lstrip, records)) == records
    return False


def _problem(record: bytes) -> str:
    try:
        decode_json(record)
    except UnicodeDecodeError:
        return "is not valid UTF-8"
    except json.JSONDecodeError as error:
        return f"is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError):
        return "nests too deeply, or has an endless number"
    return ""
