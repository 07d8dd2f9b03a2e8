"""Where a stretch of records or tokens lies, as numbers that can be looked up in bulk."""

from typing import NamedTuple

import numpy as np

from mixfeed_server.order.hashing import Ints

TOKEN_TYPES = [
    np.dtype(f"{order}{kind}{size}") for order in "<>" for kind in "iu" for size in (1, 2, 4, 8)
]
NO_MARKS = -1


class Parts(NamedTuple):
    """A number for each part: a block, a chunk, or a whole file that is read in place."""

    sizes: Ints  # in records or tokens
    numbers: Ints  # within the file
    is_in_place: Ints  # if so, all of a file's parts are read from the file itself
    is_remote_chunk: Ints
    token_types: Ints  # places in TOKEN_TYPES
    data_offsets: Ints  # of the first token, in bytes
    mark_offsets: Ints  # of the bitmap of document starts, in bytes

    @classmethod
    def of_file(
        cls,
        sizes: Ints,
        dtype: str,
        *,
        is_in_place: bool,
        is_remote_chunk: bool = False,
        data_offsets: Ints | int = 0,
        mark_offsets: Ints | int = NO_MARKS,
    ) -> "Parts":
        token_type = TOKEN_TYPES.index(np.dtype(dtype or "u1"))
        columns = np.empty((len(cls._fields), len(sizes)), np.int64)
        values = (
            sizes,
            np.arange(len(sizes)),
            is_in_place,
            is_remote_chunk,
            token_type,
            data_offsets,
            mark_offsets,
        )
        for column, value in zip(columns, values, strict=True):
            column[:] = value
        return cls(*columns)

    @classmethod
    def joined(cls, every: "list[Parts]") -> "Parts":
        return cls(*map(np.concatenate, zip(*every, strict=True)))
