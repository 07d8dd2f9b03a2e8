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
from mixfeed_server.formats import delimited, text, unicode
from mixfeed_server.formats.interface import BadRow, Cut, JsonRows, Options
from mixfeed_server.formats.source import Source

SUFFIXES = (".jsonl", ".ndjson", ".json")

_OBJECT = re.compile(r'\s*\{\s*"([^"\\]|\\.)*"\s*:')
# No JSON value holds two others with only a line break between them, so a few lines tell one
# long value from a broken row that has good rows after it.
_TELLING_LINES = 3


def recognise(source: Source) -> bool:
    return bool(_OBJECT.match(unicode.head_text(source)))


def read(source: Source, options: Options, start: int, stop: int | None) -> Iterator[object]:
    is_plain, has_bad_rows = unicode.is_plain(source), False
    for run in unicode.line_runs(source, start, stop):
        if is_plain and run.number > 1:
            yield Cut(run.start)
        with_line_ends = map(operator.add, map(len, run.lines), itertools.repeat(1))
        starts = list(itertools.accumulate(with_line_ends, initial=run.start))
        records = list(map(bytes.rstrip, run.lines))
        if _are_tidy(records):
            yield JsonRows(records, starts[:-1] if is_plain else None, run.number)
            continue
        for number, offset, line in zip(itertools.count(run.number), starts, records):
            # A byte-order mark can open any line of files that were joined together.
            if not (record := line.removeprefix(codecs.BOM_UTF8).lstrip()):
                continue
            if problem := _problem(record):
                problem = f"line {number} {problem}"
                if not has_bad_rows:
                    _check_is_jsonl(source, options, problem)
                if run.lacks_line_end:
                    raise source.error(
                        f"is cut short in its last line: {problem}. "
                        "Copy the file again, or remove that line."
                    )
                has_bad_rows = True
                yield BadRow(problem)
            else:
                place = [offset + len(line) - len(record)] if is_plain else None
                yield JsonRows([record], place, number)


def _check_is_jsonl(source: Source, options: Options, problem: str) -> None:
    """Skipping the bad rows of another kind of file would leave a few chance lines of it."""
    if not options.format and source.suffix in (*text.SUFFIXES, *delimited.SUFFIXES):
        raise source.error(
            f'starts as JSONL, but {problem}. Pass format="jsonl" if it is JSONL, '
            'or else the format that it has, such as format="text".'
        )
    if _starts_with_long_value(source):
        raise source.error(
            "starts with one JSON value over several lines, not with a row on each line. "
            'Save the rows as JSONL, or as one array for format="json".'
        )


def _starts_with_long_value(source: Source) -> bool:
    stripped = (line.strip() for run in unicode.line_runs(source) for line in run.lines)
    lines = list(itertools.islice(filter(None, stripped), _TELLING_LINES))
    start = b"\n".join(lines).decode(errors="replace")
    try:
        _, end = json.JSONDecoder().raw_decode(start)
    except json.JSONDecodeError as error:
        return len(lines) == _TELLING_LINES and error.pos == len(start)
    except (ValueError, RecursionError):
        return False
    return "\n" in start[:end]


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
