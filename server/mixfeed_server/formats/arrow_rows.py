"""Turns Arrow record batches into rows. Parquet and Arrow files share this.

pyarrow's own conversion of times depends on pandas and on the time zone database, and fails on
values that Python's types cannot hold. So it is trusted only with the plain types.
"""

import datetime
import itertools
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from mixfeed_server.formats.source import Source

ROWS_AT_ONCE = 1024

_NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EPOCH = datetime.datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=datetime.UTC)


class Guard:
    """Tells a broken file from a failed read, which pyarrow may report in the same words.

    Attributes:
        source: What pyarrow must read from.
    """

    def __init__(self, source: Source, format_name: str) -> None:
        if source.compression:
            raise source.error(
                f"is compressed with {source.compression}, but {format_name} files cannot be read"
                " that way. Decompress it: the format has compression of its own."
            )
        self.source = Source(source.path, source.size, self._read)
        self._stored, self._format_name = source, format_name
        self._failed_read: Exception | None = None

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # On bad data, pyarrow raises many of the built-in types too.
            if not self._failed_read:
                cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
                problem = f"cannot be read as {self._format_name} at {place}: {cause}."
                raise self._stored.error(problem) from error
        if self._failed_read:
            raise self._failed_read

    def _read(self, offset: int, count: int) -> bytes:
        try:
            return self._stored.read(offset, count)
        except Exception as error:
            self._failed_read = error
            raise


def kept_columns(schema: Any, wanted: Sequence[str]) -> list[str]:
    """Return the wanted columns that exist, or all if none is asked for."""
    _refuse_duplicates(schema.names, "column")
    return [name for name in schema.names if not wanted or name in wanted]


def rows(batch: Any, wanted: Sequence[str] = (), coarse: Any = None) -> Iterator[dict[str, Any]]:
    """Yield a dict for each row, or raise if the batch is not valid.

    Args:
        batch: A pyarrow RecordBatch.
        wanted: As for `kept_columns`.
        coarse: Columns whose timestamps may have overflowed 64 bits, read again in a longer unit.
    """
    batch.validate()
    columns = {name: batch.column(name) for name in kept_columns(batch.schema, wanted)}
    twins = {name: coarse.column(name) for name in coarse.schema.names} if coarse else {}
    for column in (*columns.values(), *twins.values()):
        column.validate(full=True)  # A bad offset or index would otherwise crash the process.
    for first in range(0, batch.num_rows, ROWS_AT_ONCE):
        part = slice(first, min(first + ROWS_AT_ONCE, batch.num_rows))
        values = [
            _values(column[part], twins.get(name, column)[part]) for name, column in columns.items()
        ]
        yield from _dicts(list(columns), values, part.stop - first)


def has_dictionary(kind: Any) -> bool:
    import pyarrow as pa

    if isinstance(kind, pa.BaseExtensionType):
        return has_dictionary(kind.storage_type)
    return pa.types.is_dictionary(kind) or any(has_dictionary(each.type) for each in _fields(kind))


def _refuse_duplicates(names: Sequence[str], what: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"more than one {what} is named {name!r}")


def _fields(kind: Any) -> list[Any]:
    return [kind.field(index) for index in range(kind.num_fields)]


def _dicts(names: list[str], columns: list[list[Any]], count: int) -> list[dict[str, Any]]:
    if not names:
        return [{} for _ in range(count)]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    with_offsets = types.is_list(kind) or types.is_large_list(kind)
    views = types.is_list_view(kind) or types.is_large_list_view(kind)
    return bool(with_offsets or views or types.is_fixed_size_list(kind))


def _is_plain(kind: Any) -> bool:
    import pyarrow as pa

    if pa.types.is_struct(kind) or _is_list(kind):
        fields = _fields(kind)
        _refuse_duplicates([field.name for field in fields], "field of a struct")
        return all(_is_plain(field.type) for field in fields)
    return not (
        isinstance(kind, pa.BaseExtensionType)
        or kind.num_fields
        or pa.types.is_dictionary(kind)
        or pa.types.is_float16(kind)
        or (pa.types.is_temporal(kind) and not pa.types.is_interval(kind))
    )


def _values(array: Any, coarse: Any = None) -> list[Any]:
    import pyarrow as pa

    kind, coarse = array.type, array if coarse is None else coarse
    if not len(array) or _is_plain(kind):
        return list(array.to_pylist())
    if isinstance(kind, pa.BaseExtensionType):
        return _extension_values(array, coarse)
    if pa.types.is_struct(kind):
        return _structs(array, coarse)
    if pa.types.is_map(kind):
        return _maps(array, coarse)
    if _is_list(kind):
        return _lists(array, coarse)
    if pa.types.is_dictionary(kind):
        return _dictionary_values(array)
    if pa.types.is_run_end_encoded(kind):
        return _run_values(array)
    if pa.types.is_union(kind):
        return _union_values(array)
    if pa.types.is_float16(kind):
        return _values(array.cast(pa.float32()))
    if pa.types.is_timestamp(kind):
        return _timestamps(array, coarse)
    return _other_times(array)


def _with_nulls(array: Any, values: list[Any]) -> list[Any]:
    if not array.null_count:
        return values
    valid = array.is_valid().to_pylist()
    return [value if is_valid else None for value, is_valid in zip(values, valid, strict=True)]


def _extension_values(array: Any, coarse: Any) -> list[Any]:
    # Never the type's own conversion: that depends on which libraries have been imported.
    stored = _values(array.storage, getattr(coarse, "storage", coarse))
    if array.type.extension_name == "arrow.uuid":
        return [None if each is None else uuid.UUID(bytes=each) for each in stored]
    if array.type.extension_name == "arrow.bool8":
        return [None if each is None else bool(each) for each in stored]
    return stored


def _structs(array: Any, coarse: Any) -> list[Any]:
    names = [field.name for field in _fields(array.type)]
    columns = [_values(array.field(index), coarse.field(index)) for index in range(len(names))]
    return _with_nulls(array, _dicts(names, columns, len(array)))


def _lists(array: Any, coarse: Any) -> list[Any]:
    items = iter(_values(array.flatten(), coarse.flatten()))
    lengths = array.value_lengths().to_pylist()
    return [None if count is None else list(itertools.islice(items, count)) for count in lengths]


def _maps(array: Any, coarse: Any) -> list[Any]:
    offsets = array.offsets.to_pylist()
    entries, twins = (each.values[offsets[0] : offsets[-1]] for each in (array, coarse))
    keys, items = (_values(entries.field(index), twins.field(index)) for index in (0, 1))
    pairs = zip(keys, items, strict=True)
    nested_keys = bool(array.type.key_type.num_fields)
    maps = [
        _map([list(pair) for pair in itertools.islice(pairs, stop - start)], nested_keys)
        for start, stop in itertools.pairwise(offsets)
    ]
    return _with_nulls(array, maps)


def _map(pairs: list[list[Any]], nested_keys: bool) -> object:
    if nested_keys or any(isinstance(key, list | dict | tuple) for key, _ in pairs):
        return pairs
    by_key = dict(pairs)
    return by_key if len(by_key) == len(pairs) else pairs


def _dictionary_values(array: Any) -> list[Any]:
    # Decoding converts only the entries in use, but pyarrow cannot do it for every type.
    with suppress(NotImplementedError):
        return _values(array.dictionary_decode())
    entries = _values(array.dictionary)
    return [None if index is None else entries[index] for index in array.indices.to_pylist()]


def _run_values(array: Any) -> list[Any]:
    positions = np.arange(array.offset, array.offset + len(array))
    runs = np.searchsorted(array.run_ends.to_numpy(), positions, side="right").tolist()
    values = _values(array.values[runs[0] : runs[-1] + 1])
    return [values[run - runs[0]] for run in runs]


def _union_values(array: Any) -> list[Any]:
    # From the buffers, because pyarrow's accessors ignore where a slice starts.
    def buffer(index: int, dtype: str) -> list[int]:
        whole = np.frombuffer(array.buffers()[index], dtype, array.offset + len(array))
        return list(whole[array.offset :].tolist())

    children = {code: array.field(index) for index, code in enumerate(array.type.type_codes)}
    places = buffer(2, "int32") if array.type.mode == "dense" else range(len(array))
    return [
        _values(children[code].slice(place, 1))[0]
        for code, place in zip(buffer(1, "int8"), places, strict=True)
    ]


def _ticks(array: Any) -> list[int | None]:
    import pyarrow as pa

    return list(array.view(pa.int32() if array.type.bit_width == 32 else pa.int64()).to_pylist())


def _timestamps(array: Any, coarse: Any) -> list[Any]:
    ticks, unit = _ticks(array), array.type.unit
    if coarse.type.unit != unit:
        scale = _NANOSECONDS[coarse.type.unit] // _NANOSECONDS[unit]
        ticks = [
            None if low is None or high is None else high * scale + (low - high * scale) % 2**64
            for low, high in zip(ticks, _ticks(coarse), strict=True)
        ]
    epoch = _UTC_EPOCH if array.type.tz else _EPOCH
    return [None if each is None else _timestamp(each, unit, epoch) for each in ticks]


def _other_times(array: Any) -> list[Any]:
    from pyarrow import types

    kind = array.type
    if types.is_date(kind):
        convert, unit = _date, "D" if types.is_date32(kind) else "ms"
    else:
        convert, unit = _time if types.is_time(kind) else _duration, kind.unit
    return [None if each is None else convert(each, unit) for each in _ticks(array)]


def _span(ticks: int, unit: str) -> datetime.timedelta:
    """Raise OverflowError unless a timedelta can hold the value exactly."""
    microseconds, rest = divmod(ticks * _NANOSECONDS[unit], 1000)
    if rest:
        raise OverflowError
    return datetime.timedelta(microseconds=microseconds)


def _timestamp(ticks: int, unit: Any, epoch: datetime.datetime) -> object:
    with suppress(OverflowError):
        return epoch + _span(ticks, unit)
    if -(2**63) <= ticks < 2**63:
        return np.datetime64(ticks, unit)
    # Only INT96 has more than 64 bits.
    if ticks % 1000 or abs(ticks // 1000) >= 2**63:
        raise ValueError(f"no type can hold the timestamp {ticks} ns exactly")
    return np.datetime64(ticks // 1000, "us")


def _date(ticks: int, unit: Any) -> object:
    with suppress(OverflowError):
        return _EPOCH.date() + _span(ticks, unit)
    return np.datetime64(ticks, unit)


def _time(ticks: int, unit: Any) -> object:
    with suppress(OverflowError):
        return (_EPOCH + _span(ticks, unit)).time()
    return np.timedelta64(ticks, unit)


def _duration(ticks: int, unit: Any) -> object:
    with suppress(OverflowError):
        return _span(ticks, unit)
    return np.timedelta64(ticks, unit)
