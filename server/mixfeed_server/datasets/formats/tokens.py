"""What all token formats have in common: one flat run of integers."""

from typing import NamedTuple

DTYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")


class TokenLayout(NamedTuple):
    dtype: str  # with its byte order, such as "<u2"
    data_offset: int
    size: int
    index_digest: str = ""
