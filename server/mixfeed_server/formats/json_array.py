"""One JSON array, of any size, with a row for every element."""

import codecs
import json
import re
from collections.abc import Iterator

from mixfeed_server.formats import text_lines, unicode
from mixfeed_server.formats.interface import Cut, JsonRows, Options
from mixfeed_server.formats.source import Source

SUFFIXES: tuple[str, ...] = ()

_JSONL_SUFFIXES = (".jsonl", ".ndjson")
_SPACE = re.compile(r"[ \t\r\n]*")
_CLEARLY_AN_ARRAY = re.compile(r'\s*\[(?:[ \t]*[\r\n]|\s*\{\s*")')
# This near the end of the text, a fault may be only half of a token such as -Infinity.
_LONGEST_TOKEN = 16

_parse = json.JSONDecoder().raw_decode


class _Broken(Exception):
    pass


def recognise(source: Source) -> bool:
    head = unicode.head_text(source)
    if not head.lstrip().startswith("["):
        return False
    try:
        return _is_one_array(source)
    except _Broken:
        # Either `read` will say what is wrong, or it is text such as "[INFO] Started".
        return source.suffix == ".json" or bool(_CLEARLY_AN_ARRAY.match(head))


def _is_one_array(source: Source) -> bool:
    """Read no further than the first line, which JSONL would fill with a whole value."""
    text = _Text(source, 0, None)
    text.peek()
    first_line = text.line()
    _open_array(text)
    for _ in _elements(text, stops_early=False):
        if text.line() > first_line or text.offset() > unicode.MAX_ROW_BYTES:
            return True
    if text.line() > first_line:
        return True
    if text.peek():
        if text.line() == first_line:
            raise _Broken
        return False
    if source.suffix in _JSONL_SUFFIXES:
        raise source.error(
            'is one array on one line. Pass format="json" if each element is a row, '
            'or format="jsonl" if the array is the only row.'
        )
    return True


def read(source: Source, options: Options, start: int, stop: int | None) -> Iterator[object]:
    try:
        yield from _read(source, start, stop)
    except _Broken as error:
        raise source.error(str(error)) from None


def _read(source: Source, start: int, stop: int | None) -> Iterator[object]:
    text, can_cut = _Text(source, start, stop), unicode.is_plain(source)
    if start == 0:
        if not text.peek():
            return
        _open_array(text)
    records, size = list[bytes](), 0
    for record, is_last in _elements(text, stops_early=stop is not None):
        records.append(record)
        size += len(record)
        if size >= text_lines.CUT_BYTES and not is_last:
            yield JsonRows(records)
            records, size = [], 0
            if can_cut:
                yield Cut(text.offset())
    if text.peek():
        raise _Broken(
            f"line {text.line()} has more after the end of the array. "
            'Pass format="jsonl" if every line is a row.'
        )
    if records:
        yield JsonRows(records)


class _Text:
    """A window that moves along the file's text."""

    def __init__(self, source: Source, start: int, stop: int | None) -> None:
        self._pieces = codecs.iterdecode(
            unicode.utf8_chunks(source, start, stop), "utf-8", "surrogateescape"
        )
        self._window, self._at = "", 0
        self._counted, self._line, self._offset = 0, 1, start or text_lines.text_start(source)

    def line(self) -> int:
        self._count()
        return self._line

    def offset(self) -> int:
        self._count()
        return self._offset

    def peek(self) -> str:
        """Move to the next character that is not white space, and return it, or "" at the end."""
        while True:
            space = _SPACE.match(self._window, self._at)
            assert space
            self._at = space.end()
            if self._at < len(self._window) or not self._extend():
                return self._window[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def take_value(self) -> bytes:
        end = self._value_end()
        value = self._window[self._at : end]
        try:
            encoded = value.encode()
        except UnicodeEncodeError as error:
            self._at += error.start
            raise _Broken(f"line {self.line()} is not valid UTF-8.") from None
        self._at = end
        return encoded

    def _value_end(self) -> int:
        while True:
            try:
                _, end = _parse(self._window, self._at)
            except json.JSONDecodeError as error:
                in_string = error.msg.startswith("Unterminated string")
                if not ((in_string or self._is_near_end(error.pos)) and self._extend()):
                    raise self._explain(error, in_string) from None
            except (ValueError, RecursionError) as error:
                raise _Broken(f"line {self.line()} cannot be read: {error}.") from None
            else:
                if not (self._is_near_end(end) and self._extend()):
                    return end

    def _explain(self, error: json.JSONDecodeError, in_string: bool) -> _Broken:
        self._at = error.pos
        if in_string or error.pos == len(self._window):
            return _cut_short(self)
        found = self._window[error.pos : error.pos + 20]
        cause = error.msg.removesuffix(" at")
        return _Broken(f"line {self.line()} is not valid JSON: {cause} at {found!r}.")

    def _is_near_end(self, position: int) -> bool:
        return position + _LONGEST_TOKEN > len(self._window)

    def _extend(self) -> bool:
        """Return whether there was more. Doubling keeps a long value from being parsed often."""
        unread = len(self._window) - self._at
        if unread > unicode.MAX_ROW_BYTES:
            limit = unicode.MAX_ROW_BYTES >> 20
            raise _Broken(f"line {self.line()} starts an element longer than {limit} MiB.")
        pieces, added = [], 0
        while added <= unread and (piece := next(self._pieces, "")):
            pieces.append(piece)
            added += len(piece)
        if pieces:
            self._count()
            self._window = "".join([self._window[self._at :], *pieces])
            self._at = self._counted = 0
        return bool(pieces)

    def _count(self) -> None:
        passed = self._window[self._counted : self._at]
        self._line += passed.count("\n")
        self._offset += text_lines.byte_count(passed)
        self._counted = self._at


def _open_array(text: _Text) -> None:
    first = text.peek()
    if first != "[":
        found = "a JSON object" if first == "{" else repr(first)
        raise _Broken(
            f"line {text.line()} starts with {found}, not with an array of rows. "
            'Save the array by itself, or pass format="jsonl" if every line is a row.'
        )
    text.skip()


def _elements(text: _Text, stops_early: bool) -> Iterator[tuple[bytes, bool]]:
    """Yield each element, once the mark after it is passed, and whether it is the last."""
    if text.peek() == "]":
        text.skip()
        return
    while text.peek():
        element, mark = text.take_value(), text.peek()
        if not mark:
            raise _cut_short(text)
        if mark not in ",]":
            raise _Broken(f"line {text.line()} has {mark!r} after an element, not ',' or ']'.")
        text.skip()
        yield element, mark == "]"
        if mark == "]":
            return
    if not stops_early:
        raise _cut_short(text)


def _cut_short(text: _Text) -> _Broken:
    return _Broken(f"is cut short: it ends on line {text.line()}, before the array is closed.")
