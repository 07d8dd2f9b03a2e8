"""How records are encoded. The server checks files with this code, so what it accepts decodes.

A record is JSON text, or else a byte that no JSON starts with and then MessagePack. So one batch
can mix formats, and nothing is ever unpickled.
"""

import datetime
import io
import itertools
import json
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgpack
import msgspec
import numpy as np

_MESSAGEPACK = 0xC1
_MICROSECOND = datetime.timedelta(microseconds=1)

_strict_json = msgspec.json.Decoder()
decode_strict_json = _strict_json.decode

# By MessagePack extension code: the type, and how it becomes text and back.
_AS_TEXT: dict[int, tuple[type, Callable[[Any], str], Callable[[str], object]]] = {
    1: (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    2: (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    3: (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    4: (
        datetime.timedelta,
        lambda span: str(span // _MICROSECOND),
        lambda n: int(n) * _MICROSECOND,
    ),
    5: (Decimal, str, Decimal),
    6: (int, str, int),  # beyond 64 bits
    7: (uuid.UUID, str, uuid.UUID),
}
_ARRAY, _NUMPY_SCALAR = 8, 9  # as .npy files


def decode_records(data: memoryview, ends: Sequence[int]) -> list[Any]:
    """Decode records that stand end to end."""
    # The usual case, in one call. JSON values end themselves, but for numbers: those that run
    # together leave too few values.
    with suppress(ValueError):
        values = _strict_json.decode_lines(data)
        if len(values) == len(ends):
            return values
    return [decode_record(data[start:end]) for start, end in itertools.pairwise([0, *ends])]


def decode_record(record: bytes | memoryview) -> Any:
    if record[0] != _MESSAGEPACK:
        return decode_json(record)
    return msgpack.unpackb(
        record[1:], ext_hook=_from_extension, strict_map_key=False, unicode_errors="surrogatepass"
    )


def decode_json(record: bytes | memoryview) -> Any:
    try:
        return decode_strict_json(record)
    except ValueError:
        # Python itself writes NaN, Infinity and lone surrogates, so real corpora have them.
        return json.loads(str(record, "utf-8"))


def record_encoder() -> Callable[[object], bytes]:
    """Return a function that encodes a row, and raises TypeError or ValueError if it cannot."""
    pack = msgpack.Packer(default=_to_extension, unicode_errors="surrogatepass").pack
    mark = bytes([_MESSAGEPACK])
    return lambda row: mark + pack(row)


def _to_extension(value: object) -> object:
    for code, (kind, to_text, _) in _AS_TEXT.items():
        if isinstance(value, kind):
            return msgpack.ExtType(code, to_text(value).encode())
    if isinstance(value, np.ndarray | np.generic):
        saved = io.BytesIO()
        np.lib.format.write_array(saved, np.asarray(value), (1, 0), allow_pickle=False)
        code = _ARRAY if isinstance(value, np.ndarray) else _NUMPY_SCALAR
        return msgpack.ExtType(code, saved.getvalue())
    raise TypeError(f"a value of type {type(value).__name__} cannot be served")


def _from_extension(code: int, data: bytes) -> object:
    if code in _AS_TEXT:
        return _AS_TEXT[code][2](data.decode())
    array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    return array if code == _ARRAY else array[()]
