"""What all token formats have in common: one flat run of integers."""

from typing import NamedTuple

import numpy as np

from mixfeed_server.formats.interface import Options
from mixfeed_server.formats.source import Source

DTYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")


class TokenLayout(NamedTuple):
    dtype: str  # with its byte order, such as "<u2"
    data_offset: int
    size: int


def check_layout(layout: TokenLayout, source: Source, options: Options) -> None:
    stated = np.dtype(layout.dtype)
    if options.dtype and options.dtype != stated.name:
        raise source.error(f"says that it holds {stated.name}, not dtype={options.dtype!r}.")
    expected = layout.data_offset + layout.size * stated.itemsize
    if expected != source.size:
        raise source.error(
            f"has {source.size:,} bytes, but its {layout.size:,} {stated.name} tokens end at "
            f"byte {expected:,}. It is cut short, or has something else appended."
        )
