"""Plain text, with the whole file as one row."""

from collections.abc import Iterator

from mixfeed_server.formats import unicode
from mixfeed_server.formats.interface import BadRow, Options
from mixfeed_server.formats.source import Source

SUFFIXES: tuple[str, ...] = ()


def recognise(source: Source) -> bool:
    return False


def read(source: Source, options: Options, start: int, stop: int | None) -> Iterator[object]:
    contents = _contents(source)
    if (nul := contents.find(b"\0")) >= 0:
        yield BadRow(f"line {_line_at(contents, nul)} has a NUL byte, so it is not text")
        return
    try:
        text = contents.decode()
    except UnicodeDecodeError as error:
        yield BadRow(f"line {_line_at(contents, error.start)} is not valid UTF-8")
        return
    if text and not text.isspace():
        yield {"text": text.replace("\r\n", "\n")}


def _contents(source: Source) -> bytearray:
    contents = bytearray()
    for chunk in unicode.utf8_chunks(source):
        contents += chunk
        if len(contents) > unicode.MAX_ROW_BYTES:
            raise source.error(
                f"is longer than {unicode.MAX_ROW_BYTES >> 20} MiB, the most that a row can hold. "
                'Pass format="text" for a row per line.'
            )
    return contents


def _line_at(contents: bytearray, offset: int) -> int:
    return contents.count(b"\n", 0, offset) + 1
