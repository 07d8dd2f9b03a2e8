"""Splits lines into fields: by the rules of CSV, or as a TSV file's own quotes call for."""

import csv
import enum
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mixfeed_server.formats import unicode
from mixfeed_server.formats.text_lines import Line

# The limit belongs to the whole process, so it is only ever raised.
csv.field_size_limit(max(csv.field_size_limit(), unicode.MAX_ROW_BYTES))

_EVIDENCE_BYTES = 2**22
_TAB_FIELD = r'(?:"(?:[^"]++|"")*+"|[^"\t\r\n]*+)'
_WELL_QUOTED = re.compile(rf"{_TAB_FIELD}(?:\t{_TAB_FIELD})*+[\r\n]*")


class Record(NamedTuple):
    fields: list[str]
    line: int
    last_line: int
    end: int


class Unsplittable(Exception):
    """Broken quoting, after which there is no telling where the next row starts."""


class Quotes(enum.Enum):
    """What the quotes in a TSV row are."""

    TEXT = enum.auto()
    SYNTAX = enum.auto()
    UNCLEAR = enum.auto()


def csv_records(
    lines: Iterator[Line], delimiter: str, cr_ends_lines: bool, spaced: bool = False
) -> Iterator[Record]:
    first = last = end = 0

    def texts() -> Iterator[str]:
        nonlocal first, last, end
        for line in lines:
            text, last, end = line
            first = first or last
            yield _ending_in_lf(text, cr_ends_lines)

    try:
        for fields in csv.reader(
            texts(), delimiter=delimiter, skipinitialspace=spaced, strict=True
        ):
            yield Record(fields, first, last, end)
            first = 0
    except csv.Error as error:
        raise Unsplittable(_explain(str(error), first, last)) from None


def _ending_in_lf(text: str, cr_ends_lines: bool) -> str:
    if text.endswith("\r\n"):
        return text[:-2] + "\n"
    return text[:-1] + "\n" if cr_ends_lines and text.endswith("\r") else text


def _explain(complaint: str, first: int, last: int) -> str:
    if "end of data" in complaint:
        return f"line {first} opens a quote that is never closed."
    if "field limit" in complaint:
        return (
            f"line {first} opens a quote that is not closed in {unicode.MAX_ROW_BYTES >> 20} MiB."
        )
    if "new-line" in complaint:
        return f"line {last} has a CR outside quotes, though the file's lines end with LF."
    row = f", in the row that starts on line {first}" if first != last else ""
    return f'line {last} has text after a closing quote{row}. Write a quote inside quotes as "".'


class TabSplitter:
    """Reads both kinds of TSV: that which quotes as CSV does, and that whose quotes are text.

    Most rows with a quote can only be of one kind. The others follow the first row that can, and
    a file with both kinds is refused. So a row reads the same wherever reading starts.
    """

    def __init__(
        self,
        width: int,
        cr_ends_lines: bool,
        body: Callable[[], Iterator[Line]],
        fallback: Quotes,
    ) -> None:
        self._width, self._cr_ends_lines = width, cr_ends_lines
        self._body, self._fallback = body, fallback
        self._usual: Quotes | None = None

    def records(self, lines: Iterator[Line]) -> Iterator[Record]:
        first_seen: dict[Quotes, int] = {}
        for record, quotes in self._split(lines, self._settle):
            if quotes:
                first_seen.setdefault(quotes, record.line)
                if Quotes.TEXT in first_seen and Quotes.SYNTAX in first_seen:
                    raise Unsplittable(
                        f"line {first_seen[Quotes.SYNTAX]} quotes a field as CSV does, but line "
                        f"{first_seen[Quotes.TEXT]} has a stray or unclosed quote. "
                        'Pass format="csv" to read all quotes by the rules of CSV.'
                    )
            yield record

    def _settle(self, number: int) -> Quotes:
        self._usual = self._usual or self._first_evidence() or self._fallback
        if self._usual is Quotes.UNCLEAR:
            raise Unsplittable(
                f"line {number} has quotes that may or may not be part of the text. "
                'Pass format="tsv" to keep them, or format="csv" if they enclose fields.'
            )
        return self._usual

    def _first_evidence(self) -> Quotes | None:
        for record, quotes in self._split(self._body(), lambda _: Quotes.UNCLEAR):
            if quotes in (Quotes.TEXT, Quotes.SYNTAX):
                return quotes
            if record.end > _EVIDENCE_BYTES:
                break
        return None

    def _split(
        self, lines: Iterator[Line], settle: Callable[[int], Quotes]
    ) -> Iterator[tuple[Record, Quotes | None]]:
        put_back: deque[Line] = deque()

        def take() -> Line | None:
            return put_back.popleft() if put_back else next(lines, None)

        while line := take():
            text, number, end = line
            record, quotes = Record(text.rstrip("\r\n").split("\t"), number, number, end), None
            if '"' in text:
                quoted, spanned = self._as_quoted(line, take)
                quotes = self._judge(quoted, [text for text, _, _ in spanned])
                if quotes is Quotes.UNCLEAR:
                    quotes = settle(number)
                if quoted and quotes is not Quotes.TEXT:
                    record = quoted
                else:
                    put_back.extendleft(reversed(spanned[1:]))
            yield record, quotes

    def _as_quoted(
        self, first: Line, take: Callable[[], Line | None]
    ) -> tuple[Record | None, list[Line]]:
        """Return the row by the rules of CSV, if it keeps them, and the lines taken to find out."""
        spanned = [first]

        def lines() -> Iterator[Line]:
            yield first
            while line := take():
                spanned.append(line)
                yield line

        try:
            return next(csv_records(lines(), "\t", self._cr_ends_lines)), spanned
        except Unsplittable:
            return None, spanned

    def _judge(self, quoted: Record | None, texts: list[str]) -> Quotes:
        if not quoted or not _WELL_QUOTED.fullmatch("".join(texts)):
            return Quotes.TEXT
        first_is_row, *others_are_rows = (text.count("\t") + 1 == self._width for text in texts)
        fits_as_text = first_is_row and (not others_are_rows or any(others_are_rows))
        if len(quoted.fields) != self._width:
            return Quotes.TEXT if fits_as_text else Quotes.UNCLEAR
        has_doubled_quote = len(texts) == 1 and any('"' in field for field in quoted.fields)
        return Quotes.SYNTAX if has_doubled_quote or not fits_as_text else Quotes.UNCLEAR
