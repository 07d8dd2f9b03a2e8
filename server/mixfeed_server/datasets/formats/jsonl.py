"""JSON Lines: one JSON value per line. Only LF ends a line; other line breaks are text."""

import codecs
import itertools
import json
from collections.abc import Iterator

from mixfeed.records import decode_json
from mixfeed_server.datasets.source import Source

MAX_RECORD_BYTES = 2**28

_SPACE = b" \t\r"


def lines(source: Source) -> Iterator[tuple[list[int], list[bytes]]]:
    """Yield the records in runs, each with the offset at which it starts in the file."""
    if source.read(0, 2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        raise source.error("is in UTF-16 or UTF-32. Save it as UTF-8.")
    offset, number = 0, 0
    for run in _runs_of_lines(source):
        starts, records = [], []
        for line in run:
            number += 1
            # A byte-order mark can open any line of files that were joined together.
            rest = line.removeprefix(codecs.BOM_UTF8).lstrip(_SPACE)
            if record := rest.rstrip(_SPACE):
                _check(source, record, number)
                starts.append(offset + len(line) - len(rest))
                records.append(record)
            offset += len(line) + 1
        yield starts, records


def _runs_of_lines(source: Source) -> Iterator[list[bytes]]:
    unfinished: list[bytes] = []
    number = 1
    for chunk in itertools.chain(source.chunks(), [b"\n"]):
        *run, rest = chunk.split(b"\n")
        if sum(map(len, unfinished)) + len(run[0] if run else rest) > MAX_RECORD_BYTES:
            raise source.error(f"line {number} is longer than {MAX_RECORD_BYTES >> 20} MiB.")
        if run:
            run[0] = b"".join([*unfinished, run[0]])
            unfinished.clear()
            number += len(run)
            yield run
        unfinished.append(rest)


def _check(source: Source, record: bytes, number: int) -> None:
    try:
        value = decode_json(record)
    except UnicodeDecodeError:
        raise source.error(f"line {number} is not valid UTF-8.") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise source.error(f"line {number} is not valid JSON: {cause}.") from None
    except (ValueError, RecursionError):
        raise source.error(f"line {number} nests too deeply, or has an endless number.") from None
    if number == 1 and isinstance(value, list) and source.path.lower().endswith(".json"):
        raise source.error("is one JSON array, not one value per line.")
