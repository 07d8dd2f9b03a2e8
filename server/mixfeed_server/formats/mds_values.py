"""Decodes the values of Mosaic Streaming's column encodings. All numbers are little-endian."""

import decimal
import itertools
import math
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixfeed.records import decode_json

Decoder = Callable[[bytes], object]
"""Raises ValueError for bytes that are no value of its encoding."""

_NAME_BY_CODE = {
    8: "uint8",
    9: "int8",
    16: "uint16",
    17: "int16",
    18: "float16",
    32: "uint32",
    33: "int32",
    34: "float32",
    64: "uint64",
    65: "int64",
    66: "float64",
}
_DTYPES = {name: np.dtype(name).newbyteorder("<") for name in _NAME_BY_CODE.values()}
_PIXEL_BYTES = {"L": 1, "P": 1, "LA": 2, "I;16": 2, "RGB": 3, "RGBA": 4, "CMYK": 4, "I": 4, "F": 4}


def decoder_for(encoding: str) -> Decoder | None:
    """Return None if the encoding is unknown. So is "pkl": nothing is ever unpickled."""
    name, _, details = encoding.partition(":")
    return _array_decoder(details) if name == "ndarray" else _DECODERS.get(encoding)


def _array_decoder(details: str) -> Decoder | None:
    """The details are "", "int32" or "int32:2,3". What they leave open is stored in each value."""
    name, has_shape, dimensions = details.partition(":")
    try:
        shape = tuple(map(int, dimensions.split(","))) if has_shape else None
    except ValueError:
        return None
    if (details and name not in _DTYPES) or (shape and min(shape) < 1):
        return None
    return partial(_array, _DTYPES.get(name), shape)


def _array(dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None, data: bytes) -> NDArray[Any]:
    at = 0
    if dtype is None:
        (code,), at = _unpack("B", data, at)
        if code not in _NAME_BY_CODE:
            raise ValueError(f"{code} is not a code for an array's type")
        dtype = _DTYPES[_NAME_BY_CODE[code]]
    if shape is None:
        (layout,), at = _unpack("B", data, at)
        dimension_count, dimension_width = divmod(layout, 4)
        shape, at = _unpack(f"{dimension_count}{'BHIQ'[dimension_width]}", data, at)
    _check_size(len(data) - at, math.prod(shape) * dtype.itemsize)
    return np.frombuffer(data, dtype, offset=at).reshape(shape)


def _number(dtype: np.dtype[Any], data: bytes) -> object:
    _check_size(len(data), dtype.itemsize)
    return np.frombuffer(data, dtype).item()


def _decimal(data: bytes) -> decimal.Decimal:
    try:
        return decimal.Decimal(data.decode())
    except decimal.InvalidOperation:
        raise ValueError("it is not a decimal number") from None


def _json(data: bytes) -> object:
    try:
        return decode_json(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _raw_image(data: bytes) -> dict[str, object]:
    """Return the arguments of PIL.Image.frombytes."""
    (width, height, mode_bytes), at = _unpack("3I", data, 0)
    (stored_mode,), at = _unpack(f"{mode_bytes}s", data, at)
    mode = stored_mode.decode()
    if mode in _PIXEL_BYTES:
        _check_size(len(data) - at, width * height * _PIXEL_BYTES[mode])
    return {"mode": mode, "size": [width, height], "data": data[at:]}


def _list(decode: Decoder, data: bytes) -> list[object]:
    (reserved,), at = _unpack("I", data, 0)
    if reserved:
        raise ValueError(f"it is a list of the unknown kind {reserved}")
    return _counted_items(decode, data[at:])


def _counted_items(decode: Decoder, data: bytes) -> list[object]:
    (count,), at = _unpack("I", data, 0)
    sizes, at = _unpack(f"{count}I", data, at)
    _check_size(len(data) - at, sum(sizes))
    edges = itertools.accumulate(sizes, initial=at)
    return [decode(data[start:stop]) for start, stop in itertools.pairwise(edges)]


def _unpack(layout: str, data: bytes, at: int) -> tuple[tuple[Any, ...], int]:
    """Return the fields, and where the data after them starts."""
    try:
        return struct.unpack_from(f"<{layout}", data, at), at + struct.calcsize(f"<{layout}")
    except struct.error:
        raise ValueError("it breaks off in its header") from None


def _check_size(found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(f"it has {found:,} bytes of data, not {expected:,}")


_DECODERS: dict[str, Decoder] = {
    **{name: partial(_number, dtype) for name, dtype in _DTYPES.items()},
    "int": partial(_number, _DTYPES["int64"]),
    "bytes": bytes,
    "str": bytes.decode,
    "json": _json,
    "str_int": int,
    "str_float": float,
    "str_decimal": _decimal,
    "jpeg": bytes,
    "png": bytes,
    "pil": _raw_image,
    "jpeg_array": partial(_counted_items, bytes),
    "jpegarray": partial(_counted_items, bytes),
    "list[jpeg]": partial(_list, bytes),
    "list[png]": partial(_list, bytes),
    "list[pil]": partial(_list, _raw_image),
}
