"""Decoded lines, one at a time, for formats in which a CR alone may end a line."""

import codecs
import io
from collections.abc import Iterator

from mixfeed_server.formats import unicode
from mixfeed_server.formats.source import Source, as_file

CUT_BYTES = 2**17

Line = tuple[str, int, int]
"""The text with its ending, its number from where reading started, and the offset of its end."""


def lines(source: Source, cr_ends_lines: bool, start: int, stop: int | None) -> Iterator[Line]:
    """Yield the lines. Bytes that are not UTF-8 are kept, for `is_utf8` to find."""
    chunks = unicode.utf8_chunks(source, start, stop)
    return _split(source, chunks, cr_ends_lines, start or text_start(source))


def first_lines(source: Source, cr_ends_lines: bool) -> Iterator[Line]:
    """Yield the same lines in small reads, for a caller that will soon have seen enough."""
    unicode.check_is_text(source)
    chunks = _small_chunks(source) if unicode.is_plain(source) else unicode.utf8_chunks(source)
    return _split(source, chunks, cr_ends_lines, text_start(source))


def text_start(source: Source) -> int:
    return len(codecs.BOM_UTF8) if source.head.startswith(codecs.BOM_UTF8) else 0


def is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def byte_count(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "surrogateescape"))


def _small_chunks(source: Source) -> Iterator[bytes]:
    yield source.head[text_start(source) :]
    offset = len(source.head)
    while chunk := source.read(offset, min(offset, 2**22)):
        yield chunk
        offset += len(chunk)


def _split(source: Source, chunks: Iterator[bytes], at_cr: bool, offset: int) -> Iterator[Line]:
    file = io.TextIOWrapper(as_file(chunks), "utf-8", "surrogateescape", "" if at_cr else "\n")
    number, limit = 0, unicode.MAX_ROW_BYTES
    while text := file.readline(limit + 1):
        number, size = number + 1, byte_count(text)
        if size > limit:
            raise source.error(f"line {number} is longer than {limit >> 20} MiB.")
        offset += size
        yield text, number, offset
