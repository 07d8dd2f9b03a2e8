"""CSV and TSV with a header. Every value is a string."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from mixfeed_server.formats import text_lines, unicode
from mixfeed_server.formats.delimited_fields import (
    Quotes,
    Record,
    TabSplitter,
    Unsplittable,
    csv_records,
)
from mixfeed_server.formats.interface import BadRow, Cut, OnLines, Options
from mixfeed_server.formats.source import Source
from mixfeed_server.formats.text_lines import Line

SUFFIXES = (".csv", ".tsv", ".tab")

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 32
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?\1*[\r\n]*', re.IGNORECASE)


def recognise(source: Source) -> bool:
    return False


def read(source: Source, options: Options, start: int, stop: int | None) -> Iterator[object]:
    try:
        yield from _read(source, options, start, stop)
    except Unsplittable as error:
        raise source.error(str(error)) from None


def _read(source: Source, options: Options, start: int, stop: int | None) -> Iterator[object]:
    top = _Top.of(source)
    delimiter = _delimiter(top, options)
    header = next(top.records(delimiter), None)
    if not header:
        return
    if start == 0:
        _refuse_title(top, header, delimiter, options)
        _refuse_bad_names(source, header)
    columns, can_cut, last_cut = _Columns(source, header), unicode.is_plain(source), start
    lines = text_lines.lines(source, top.cr_ends_lines, start, stop)
    body = lines if start else _after(header.last_line, lines)
    for record in _body_records(top, header, delimiter, options, body):
        if not columns.is_blank(record.fields):
            row = columns.row(record)
            yield row if isinstance(row, BadRow) else OnLines(row, record.line, record.last_line)
        if can_cut and last_cut + text_lines.CUT_BYTES <= record.end < source.size:
            yield Cut(last_cut := record.end)


@dataclass(frozen=True)
class _Top:
    """The start of a file, which can be tried with one delimiter after another."""

    source: Source
    cr_ends_lines: bool
    hinted_delimiter: str

    @classmethod
    def of(cls, source: Source) -> "_Top":
        first, _, _ = next(text_lines.first_lines(source, cr_ends_lines=True), ("", 0, 0))
        hint = _EXCEL_HINT.fullmatch(first)
        return cls(source, _first_ending_is_cr(source), hint[1] if hint else "")

    def lines(self, after: int = 0) -> Iterator[Line]:
        lines = text_lines.first_lines(self.source, self.cr_ends_lines)
        return _after(max(after, 1 if self.hinted_delimiter else 0), lines)

    def records(self, delimiter: str) -> Iterator[Record]:
        return self._records(delimiter, self.is_spaced(delimiter))

    def is_spaced(self, delimiter: str) -> bool:
        """Return whether the header reads like "a, b, c", where the spaces belong to no field."""
        header = next(self._records(delimiter, spaced=False), None)
        if not header or len(header.fields) == 1 or delimiter.isspace():
            return False
        return all(name.startswith(" ") and not name.endswith(" ") for name in header.fields[1:])

    def _records(self, delimiter: str, spaced: bool) -> Iterator[Record]:
        records = csv_records(self.lines(), delimiter, self.cr_ends_lines, spaced)
        return (record for record in records if "".join(record.fields).strip())

    def widths(self, delimiter: str, count: int = _SAMPLE_ROWS) -> list[int]:
        """Return the number of fields in the header and the first rows, as far as they split."""
        widths = []
        with contextlib.suppress(Unsplittable):
            for record in itertools.islice(self.records(delimiter), count):
                widths.append(len(record.fields))
        return widths


def _after(number: int, lines: Iterator[Line]) -> Iterator[Line]:
    return itertools.islice(lines, number, None)


def _first_ending_is_cr(source: Source) -> bool:
    lines = (text for text, _, _ in text_lines.first_lines(source, cr_ends_lines=True))
    quotes = 0
    for text in itertools.islice(lines, _SAMPLE_ROWS):
        quotes += text.count('"')
        if quotes % 2 == 0:
            # CR CR LF is one ending: the csv module writes it to a text file on Windows.
            return text.endswith("\r") and next(lines, "") != "\r\n"
    return b"\n" not in source.head


def _is_named_tsv(source: Source, options: Options) -> bool:
    return options.format == "tsv" or source.suffix in (".tsv", ".tab")


def _delimiter(top: _Top, options: Options) -> str:
    if len(options.delimiter) > 1 or options.delimiter in ('"', "\r", "\n"):
        raise top.source.error(
            f"cannot be split at {options.delimiter!r}: "
            "a delimiter is one character, and not a quote or a line ending."
        )
    if given := options.delimiter or top.hinted_delimiter:
        return given
    in_header = [each for each in _DELIMITERS if sum(top.widths(each, 1)) > 1]
    if _is_named_tsv(top.source, options) and ("\t" in in_header or not in_header):
        return "\t"
    if len(in_header) > 1:
        return _best_fitting(top, in_header)
    return in_header[0] if in_header else ","


def _best_fitting(top: _Top, candidates: list[str]) -> str:
    samples = {each: top.widths(each) for each in candidates}
    fitting = {each: widths.count(widths[0]) for each, widths in samples.items()}
    best = [each for each in candidates if fitting[each] == max(fitting.values())]
    if len(best) > 1:
        raise top.source.error(
            f"has a header and first rows that split as well at {best[0]!r} as at {best[1]!r}. "
            "Pass delimiter= to say which is meant."
        )
    return best[0]


def _refuse_title(top: _Top, header: Record, delimiter: str, options: Options) -> None:
    """Raise if the rows make a wider table than the supposed header does."""
    width, widths = len(header.fields), top.widths(delimiter)[1:]
    is_tsv = delimiter == "\t" and _is_named_tsv(top.source, options)
    is_stated = options.delimiter or top.hinted_delimiter or is_tsv
    is_borne_out = width > 1 and 2 * widths.count(width) > len(widths)
    if is_borne_out:
        return
    for each in delimiter if is_stated else _DELIMITERS:
        rows = top.widths(each)[1:]
        for usual, count in Counter(rows).most_common():
            is_wider = usual > (width if each == delimiter else 1)
            if is_wider and count >= 2 and 2 * count >= len(rows):
                raise top.source.error(
                    f"line {header.line} has {_fields(width)}, but the lines below it have "
                    f"{usual}, split at {each!r}. The header must come first and name every "
                    "column: remove any title above it, or pass delimiter= if it is another."
                )


def _refuse_bad_names(source: Source, header: Record) -> None:
    names = "".join(header.fields)
    if "\0" in names or not text_lines.is_utf8(names):
        raise source.error(f"line {header.line}, the header, is not valid UTF-8 text.")
    for name, count in Counter(header.fields).items():
        if name.strip() and count > 1:
            raise source.error(
                f"line {header.line}, the header, has the name {name[:80]!r} {count} times."
            )


def _body_records(
    top: _Top, header: Record, delimiter: str, options: Options, lines: Iterator[Line]
) -> Iterator[Record]:
    if delimiter != "\t" or options.format == "csv" or _is_quoted(top, header):
        return csv_records(lines, delimiter, top.cr_ends_lines, top.is_spaced(delimiter))
    fallback = Quotes.TEXT if options.format == "tsv" else Quotes.UNCLEAR
    splitter = TabSplitter(
        len(header.fields), top.cr_ends_lines, lambda: top.lines(header.last_line), fallback
    )
    return splitter.records(lines)


def _is_quoted(top: _Top, header: Record) -> bool:
    text, _, _ = next(top.lines(after=header.line - 1))
    return text.startswith('"') or '\t"' in text


class _Columns:
    def __init__(self, source: Source, header: Record) -> None:
        self._source, self._header_line, self._names = source, header.line, header.fields
        # The first may be the index that pandas writes. Spreadsheets leave others, with no values.
        self._unnamed = [at for at, name in enumerate(self._names) if at and not name.strip()]
        self._named = [at not in self._unnamed for at in range(len(self._names))]

    def is_blank(self, fields: list[str]) -> bool:
        return not any(fields) or (len(fields) != len(self._names) and "".join(fields).isspace())

    def row(self, record: Record) -> dict[str, str] | BadRow:
        fields, names = record.fields, self._names
        if len(fields) != len(names):
            return BadRow(f"{_place(record)} has {_fields(len(fields))}, not {len(names)}")
        if not text_lines.is_utf8("".join(fields)):
            return BadRow(f"{_place(record)} is not valid UTF-8")
        if len(names) > 1 and fields[-1] == names[-1] and self._is_header(fields):
            return BadRow(f"{_place(record)} repeats the header")
        if not self._unnamed:
            return dict(zip(names, fields, strict=True))
        self._refuse_unnamed_values(record)
        return dict(itertools.compress(zip(names, fields, strict=True), self._named))

    def _is_header(self, fields: list[str]) -> bool:
        # Files that were joined with `cat` keep their byte-order marks too.
        return [fields[0].removeprefix("\ufeff"), *fields[1:]] == self._names

    def _refuse_unnamed_values(self, record: Record) -> None:
        for at in self._unnamed:
            if record.fields[at]:
                raise self._source.error(
                    f"{_place(record)} has a value in column {at + 1}, which has no name on line "
                    f"{self._header_line}. Name it, or remove any title above the header."
                )


def _place(record: Record) -> str:
    if record.line == record.last_line:
        return f"line {record.line}"
    return f"line {record.line} (to line {record.last_line})"


def _fields(count: int) -> str:
    return "1 field" if count == 1 else f"{count} fields"
