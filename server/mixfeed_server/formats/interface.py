"""What a record format provides. A module with these names will do."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import msgspec

from mixfeed_server.formats.source import Source


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What the user said about how to read a dataset's files."""

    format: str = ""
    dtype: str = ""
    field: str = ""
    fields: tuple[str, ...] = ()
    tokenizer: str = ""
    end_of_document: int | str | None = None
    delimiter: str = ""
    skip_bad_rows: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        """The only fields that will be kept, or none for all. A format may skip the others."""
        return (self.field,) if self.field else self.fields


@dataclass(frozen=True)
class Cut:
    """A place between two rows at which `read` can start or stop, such as a byte offset."""

    place: int


@dataclass(frozen=True)
class BadRow:
    """Stands for a row that is broken, where the rows after it can still be read."""

    problem: str
    """The place and the cause, as in "line 7 has 3 fields, not 4"."""


@dataclass(frozen=True)
class JsonRows:
    """Many rows that are served as the JSON text that they are."""

    records: list[bytes]
    starts: list[int] | None = None
    """Where each lies in the file, if it can be read from there."""
    line: int = 0
    """Of the first, if each has a line and the others follow it. Counted as for `OnLines`."""


@dataclass(slots=True)
class OnLines:
    """A row with its first and last line, counted from 1 at the place where reading started."""

    row: object
    first: int
    last: int


class Format(Protocol):
    @property
    def SUFFIXES(self) -> tuple[str, ...]:
        """Lower-case endings such as ".csv". They count when no format knows the contents."""

    def recognise(self, source: Source) -> bool:
        """Return whether the contents are certainly of this format."""

    def read(
        self, source: Source, options: Options, start: int, stop: int | None
    ) -> Iterable[object]:
        """Yield the rows from the Cut `start` (0: the beginning) to the Cut `stop` (None: the end).

        Among the rows may be BadRows and Cuts, whose places must grow. A file without Cuts is
        always read whole. Raise `source.error(...)` if the rest cannot be read.
        """
