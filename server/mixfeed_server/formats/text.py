"""Plain text, with a row for every line that is not blank."""

from collections.abc import Iterator

from mixfeed_server.formats import text_lines, unicode
from mixfeed_server.formats.interface import BadRow, Cut, OnLines, Options
from mixfeed_server.formats.source import Source

SUFFIXES = (".txt", ".text")

_SAMPLE_BYTES = 2**14


def recognise(source: Source) -> bool:
    return False


def read(source: Source, options: Options, start: int, stop: int | None) -> Iterator[object]:
    cr_ends_lines, can_cut, last_cut = _has_only_cr(source), unicode.is_plain(source), start
    for text, number, end in text_lines.lines(source, cr_ends_lines, start, stop):
        if cr_ends_lines and text.endswith("\n"):
            raise source.error(
                f"line {number} ends with LF, but those before it with CR alone. "
                "Save the file with one kind of line ending."
            )
        if not text.isspace():
            yield _row(text.rstrip("\r\n"), number)
        if can_cut and last_cut + text_lines.CUT_BYTES <= end < source.size:
            yield Cut(last_cut := end)


def _has_only_cr(source: Source) -> bool:
    """Among lines that end with LF, a CR alone is part of the text, as in scraped pages."""
    for text, _, end in text_lines.first_lines(source, cr_ends_lines=True):
        if text.endswith("\n"):
            return False
        if end - text_lines.text_start(source) > _SAMPLE_BYTES:
            break
    return True


def _row(text: str, number: int) -> OnLines | BadRow:
    if "\0" in text:
        return BadRow(f"line {number} has a NUL byte, so it is not text")
    if not text_lines.is_utf8(text):
        return BadRow(f"line {number} is not valid UTF-8")
    return OnLines({"text": text}, number, number)
