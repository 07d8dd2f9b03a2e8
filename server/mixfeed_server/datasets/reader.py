"""Reads a dataset as one sequence of records or tokens: its files, joined in order."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mixfeed_server.datasets import line_index
from mixfeed_server.datasets.description import File
from mixfeed_server.datasets.grouping import read_by_group, slots_by_group
from mixfeed_server.datasets.open_files import OpenFiles
from mixfeed_server.order.hashing import Ints

Tokens = NDArray[np.integer]


class Reader:
    def __init__(self, files: Sequence[File], open_files: OpenFiles) -> None:
        self._files = [file for file in files if file.size]
        self._starts = np.cumsum([0, *(file.size for file in self._files)])
        self._open_files = open_files

    def records(self, indices: Ints) -> list[bytes]:
        def read(number: int, rows: Ints) -> list[bytes]:
            return line_index.read(self._open_files, self._files[number], rows.tolist())

        numbers = self._file_numbers(indices)
        return read_by_group(numbers, indices - self._starts[numbers], read)

    def read_windows(self, starts: Ints, out: Tokens, rows: Ints) -> None:
        """Fill each of these rows of `out` with the tokens from its start on."""
        width = out.shape[1]
        places, counts = rows * width, np.full(len(rows), width)
        while len(starts):  # once more for the windows that run on into the next file
            numbers = self._file_numbers(starts)
            fitting = np.minimum(counts, self._starts[numbers + 1] - starts)
            for number, slots in slots_by_group(numbers):
                offsets = starts[slots] - self._starts[number]
                self._read_tokens(
                    self._files[number], out.ravel(), places[slots], offsets, fitting[slots]
                )
            rest = fitting < counts
            starts, places, counts = (
                (starts + fitting)[rest],
                (places + fitting)[rest],
                (counts - fitting)[rest],
            )

    def _read_tokens(
        self, file: File, out: Tokens, places: Ints, starts: Ints, counts: Ints
    ) -> None:
        stored = np.dtype(file.dtype)
        if stored == out.dtype:
            size = stored.itemsize
            ranges = (places * size, file.data_offset + starts * size, counts * size)
            self._open_files.read(
                file, lambda handle: handle.read_into(out.view(np.uint8), *ranges)
            )
            return
        tokens, firsts = np.empty(counts.sum(), stored), counts.cumsum() - counts
        self._read_tokens(file, tokens, firsts, starts, counts)
        for place, first, count in zip(
            places.tolist(), firsts.tolist(), counts.tolist(), strict=True
        ):
            out[place : place + count] = tokens[first : first + count]

    def _file_numbers(self, indices: Ints) -> Ints:
        return self._starts.searchsorted(indices, side="right") - 1
