"""Where a stretch of records or tokens lies, as numbers that can be looked up in bulk."""

import itertools
from typing import Literal, NamedTuple

import numpy as np

from mixfeed_server.order.hashing import Ints

TOKEN_TYPES = [
    np.dtype(f"{order}{kind}{size}") for order in "<>" for kind in "iu" for size in (1, 2, 4, 8)
]
_ITEM_SIZES = np.array([each.itemsize for each in TOKEN_TYPES])
NO_MARKS = -1


class Layout(NamedTuple):
    """One file's parts in plain numbers: arrays for each of many files would be slow to make."""

    sizes: list[int]
    dtype: str
    is_in_place: bool
    marks: Literal["none", "apart", "after the tokens"]
    is_remote_chunk: bool = False
    data_offset: int = 0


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
    def of_files(cls, files: list[Layout]) -> "Parts":
        counts = np.array([len(file.sizes) for file in files], np.int64)

        def for_each_part(values: list[int]) -> Ints:
            return np.array(values, np.int64).repeat(counts)

        sizes = np.fromiter(itertools.chain.from_iterable(file.sizes for file in files), np.int64)
        firsts, before = (counts.cumsum() - counts).repeat(counts), sizes.cumsum() - sizes
        dtypes = {file.dtype for file in files}
        type_of = {dtype: TOKEN_TYPES.index(np.dtype(dtype or "u1")) for dtype in dtypes}
        types = for_each_part([type_of[file.dtype] for file in files])
        in_place = for_each_part([file.is_in_place for file in files])
        headers = for_each_part([file.data_offset for file in files])
        has_marks = for_each_part([file.marks != "none" for file in files])
        marks_follow = for_each_part([file.marks == "after the tokens" for file in files])
        return cls(
            sizes=sizes,
            numbers=np.arange(len(sizes)) - firsts,
            is_in_place=in_place,
            is_remote_chunk=for_each_part([file.is_remote_chunk for file in files]),
            token_types=types,
            data_offsets=in_place * (headers + (before - before[firsts]) * _ITEM_SIZES[types]),
            mark_offsets=np.where(has_marks, marks_follow * sizes * _ITEM_SIZES[types], NO_MARKS),
        )

    @classmethod
    def joined(cls, every: "list[Parts]") -> "Parts":
        return cls(*map(np.concatenate, zip(*every, strict=True)))
