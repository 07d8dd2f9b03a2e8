"""Parquet files. A Cut is the number of the row group that follows it."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

from mixfeed_server.formats import arrow_rows
from mixfeed_server.formats.interface import Cut, Options
from mixfeed_server.formats.source import Source

SUFFIXES = (".parquet", ".parq", ".pq")

_MAGIC = b"PAR1"
_PAGE_HEADER_START = b"\x15"
_BATCH_BYTES = _COLUMN_READ_BYTES = 2**22


def recognise(source: Source) -> bool:
    # The magic alone could be the start of a text file.
    if not source.head.startswith(_MAGIC):
        return False
    if source.head.startswith(_MAGIC + _PAGE_HEADER_START):
        return True
    tail = source.read(source.size - 8, 8)
    return tail[4:] == _MAGIC and int.from_bytes(tail[:4], "little") < source.size


def outline(source: Source) -> list[tuple[int, int, int]]:
    """Return each row group's number, rows and uncompressed bytes, from the footer alone."""
    guard = arrow_rows.Guard(source, "Parquet")
    with guard.at("the footer"):
        return _groups(_open(guard.source))


def column_names(source: Source) -> list[str]:
    guard = arrow_rows.Guard(source, "Parquet")
    with guard.at("the footer"):
        return list(_open(guard.source).schema_arrow.names)


def read(source: Source, options: Options, start: int, stop: int | None) -> Iterator[object]:
    guard = arrow_rows.Guard(source, "Parquet")
    with guard.at("the footer"):
        file = _open(guard.source)
        groups, columns = _groups(file), _Columns(guard.source, file, options.columns)
    for number, count, size in groups[start:stop]:
        if number > start:
            yield Cut(number)
        with guard.at(f"row group {number}"):
            yield from columns.rows(number, count, size)


def _open(source: Source, **settings: object) -> Any:
    import pyarrow.parquet as pq

    if "metadata" not in settings and (footer := _footer(source)):
        settings["metadata"] = pq.read_metadata(io.BytesIO(footer))
    # Without a buffer size, or with pre_buffer, a group's columns are held in memory whole.
    file = pq.ParquetFile(
        source.open(),
        buffer_size=_COLUMN_READ_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
        **settings,
    )
    arrow_rows.kept_columns(file.schema_arrow, ())
    return file


def _footer(source: Source) -> bytes:
    """pyarrow would fetch 64 KiB on speculation, again for every row group that is built."""
    ending = source.read(source.size - 8, 8)
    length = int.from_bytes(ending[:4], "little")
    if ending[4:] != _MAGIC or length > source.size - 12:
        return b""  # pyarrow says what is wrong
    return _MAGIC + source.read(source.size - 8 - length, length) + ending


def _groups(file: Any) -> list[tuple[int, int, int]]:
    footer = file.metadata
    groups = map(footer.row_group, range(footer.num_row_groups))
    found = [(number, each.num_rows, each.total_byte_size) for number, each in enumerate(groups)]
    # pyarrow stops at a group's count, so one that is too low would drop rows silently.
    counts = [count for _, count, _ in found]
    if sum(counts) != footer.num_rows or min(counts, default=0) < 0:
        raise ValueError(f"the row groups do not add up to the file's {footer.num_rows} rows")
    return found


class _Columns:
    """The wanted columns of a file."""

    def __init__(self, source: Source, file: Any, wanted: Sequence[str]) -> None:
        self._file, self._wanted = file, wanted
        # By number, because pyarrow takes a dot in a name for a path into a struct.
        owners = [path[0] for path in file.reader.column_paths]
        kept = set(arrow_rows.kept_columns(file.schema_arrow, wanted))
        self._leaves = [leaf for leaf, owner in enumerate(owners) if owner in kept]
        # pyarrow gives INT96 either to the nanosecond or beyond the years 1677 to 2262, and
        # overflows silently. Two readings together have it all.
        int96 = {
            owners[leaf]
            for leaf in self._leaves
            if file.schema.column(leaf).physical_type == "INT96"
        }
        self._coarse_leaves = [leaf for leaf, owner in enumerate(owners) if owner in int96]
        if int96:
            self._coarse = _open(source, metadata=file.metadata, coerce_int96_timestamp_unit="ms")

    def rows(self, group: int, count: int, size: int) -> Iterator[object]:
        found = 0
        batch_rows = max(1, min(arrow_rows.ROWS_AT_ONCE, _BATCH_BYTES * count // max(size, 1)))
        for batch, coarse in self._batches(group, batch_rows) if count else ():
            found += batch.num_rows
            yield from arrow_rows.rows(batch, self._wanted, coarse)
        if found != count:
            raise ValueError(f"it has {found} rows, but the footer says {count}")

    def _batches(self, group: int, batch_rows: int) -> Iterator[tuple[Any, Any]]:
        def batches(file: Any, leaves: list[int]) -> Any:
            return file.reader.iter_batches(batch_rows, [group], leaves, use_threads=False)

        exact = batches(self._file, self._leaves)
        if self._coarse_leaves:
            return zip(exact, batches(self._coarse, self._coarse_leaves), strict=True)
        return ((batch, None) for batch in exact)
