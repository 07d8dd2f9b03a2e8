"""The one place where text files become UTF-8, and then lines."""

import codecs
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from mixfeed_server.formats import stand_ins
from mixfeed_server.formats.source import Source

MAX_ROW_BYTES = 2**28

_RUN_BYTES = 2**17
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Lines(NamedTuple):
    """Some whole lines. Only LF ends one, and is left out; a CR before it is still there."""

    lines: list[bytes]
    number: int
    """Of the first line, counted from 1 at the place where reading started."""
    start: int
    end: int
    """Byte offsets in the file, if it `is_plain`. The next line starts at `end`."""
    lacks_line_end: bool = False
    """Only the file's last line can, and it then comes alone."""


def encoding_of(source: Source) -> str:
    head = source.head
    for mark, encoding in _ENCODING_BY_MARK.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero bytes beside ASCII characters.
    zeros = tuple(byte == 0 for byte in head[:4])
    unmarked = {(False, True, False, True): "utf-16-le", (True, False, True, False): "utf-16-be"}
    return next((name for pattern, name in unmarked.items() if pattern == zeros), "utf-8")


def is_plain(source: Source) -> bool:
    """Return whether the stored bytes are the UTF-8 text itself, so that it can be read in part."""
    return not source.compression and encoding_of(source) == "utf-8"


def head_text(source: Source) -> str:
    """Return the start of the text, as far as it decodes, for telling formats apart."""
    return source.head.decode(encoding_of(source), "ignore").removeprefix("\ufeff")


def check_is_text(source: Source) -> None:
    """Recognition refuses these files too, but format= passes it by."""
    stand_ins.refuse_lfs_pointer(source)
    stand_ins.refuse_zip(source)


def utf8_chunks(source: Source, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    """Yield the text after any byte-order mark. UTF-8 is passed on without being checked."""
    check_is_text(source)
    encoding = encoding_of(source)
    if encoding == "utf-8":
        chunks = source.chunks(start, stop)
        if start == 0 and source.head.startswith(codecs.BOM_UTF8):
            first = b""
            while len(first) < len(codecs.BOM_UTF8):
                first += next(chunks)
            yield first.removeprefix(codecs.BOM_UTF8)
        yield from chunks
        return
    try:
        for text in codecs.iterdecode(source.chunks(), encoding):
            yield text.encode()
    except UnicodeError as error:
        cause = getattr(error, "reason", error)
        raise source.error(f"starts as {encoding.upper()}, but has {cause}.") from None


def line_runs(source: Source, start: int = 0, stop: int | None = None) -> Iterator[Lines]:
    """Yield every line, about 128 KiB at a time. The last needs no LF."""
    if start == 0 and source.head.startswith(codecs.BOM_UTF8):
        offset = len(codecs.BOM_UTF8)
    else:
        offset = start
    number, unfinished, unfinished_bytes = 1, list[bytes](), 0
    pieces = (
        chunk[at : at + _RUN_BYTES]
        for chunk in utf8_chunks(source, start, stop)
        for at in range(0, len(chunk), _RUN_BYTES)
    )
    for piece in itertools.chain(pieces, [None]):
        if piece is None:
            if unfinished_bytes:
                end = offset + unfinished_bytes
                yield Lines([b"".join(unfinished)], number, offset, end, lacks_line_end=True)
            return
        *lines, rest = piece.split(b"\n")
        if unfinished_bytes + len(lines[0] if lines else rest) > MAX_ROW_BYTES:
            raise source.error(f"line {number} is longer than {MAX_ROW_BYTES >> 20} MiB.")
        if lines:
            lines[0] = b"".join([*unfinished, lines[0]])
            end = offset + unfinished_bytes + len(piece) - len(rest)
            yield Lines(lines, number, offset, end)
            number, offset, unfinished, unfinished_bytes = number + len(lines), end, [], 0
        unfinished.append(rest)
        unfinished_bytes += len(rest)
