"""Reads a dataset as one sequence of records or tokens: its files, joined in order."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mixfeed_server.datasets import line_index
from mixfeed_server.datasets.description import File
from mixfeed_server.datasets.open_files import OpenFiles


class Reader:
    def __init__(self, files: Sequence[File], open_files: OpenFiles) -> None:
        self._files = [file for file in files if file.size]
        self._starts = [0, *itertools.accumulate(file.size for file in self._files)]
        self._open_files = open_files

    def records(self, indices: Sequence[int]) -> list[bytes]:
        records = [b""] * len(indices)
        for number, slots in self._slots_by_file(indices).items():
            rows = [indices[slot] - self._starts[number] for slot in slots]
            found = line_index.read(self._open_files, self._files[number], rows)
            for slot, record in zip(slots, found, strict=True):
                records[slot] = record
        return records

    def windows(
        self, starts: Sequence[int], width: int, dtype: np.dtype[np.integer]
    ) -> list[bytes]:
        """Return `width` tokens from each start, as `dtype`."""
        windows = [b""] * len(starts)
        for number, slots in self._slots_by_file(starts).items():
            first, end = self._starts[number : number + 2]
            offsets = [starts[slot] - first for slot in slots]
            found = self._tokens(self._files[number], offsets, width, dtype)
            for slot, window in zip(slots, found, strict=True):
                if starts[slot] + width > end:
                    window += self._heads(number + 1, starts[slot] + width - end, dtype)
                windows[slot] = window
        return windows

    def _heads(self, number: int, count: int, dtype: np.dtype[np.integer]) -> bytes:
        """Return `count` tokens from the start of a file on, through as many files as it takes."""
        pieces = []
        while count > 0:
            pieces += self._tokens(self._files[number], [0], count, dtype)
            count -= self._files[number].size
            number += 1
        return b"".join(pieces)

    def _tokens(
        self, file: File, starts: list[int], most: int, dtype: np.dtype[np.integer]
    ) -> list[bytes]:
        stored = np.dtype(file.dtype)
        item_size, base, size = stored.itemsize, file.data_offset, file.size
        offsets = [base + start * item_size for start in starts]
        counts = [min(most, size - start) * item_size for start in starts]
        pieces = self._open_files.read(file, offsets, counts)
        if stored == dtype:
            return pieces
        return [np.frombuffer(piece, stored).astype(dtype).tobytes() for piece in pieces]

    def _slots_by_file(self, indices: Sequence[int]) -> dict[int, list[int]]:
        if len(self._files) == 1:
            return {0: list(range(len(indices)))}
        slots = defaultdict(list)
        for slot, index in enumerate(indices):
            slots[bisect.bisect_right(self._starts, index) - 1].append(slot)
        return slots
