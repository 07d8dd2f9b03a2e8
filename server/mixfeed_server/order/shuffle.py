"""Turns a dataset's draws into (epoch, index): every pass holds each sample once.

`full` permutes all samples. `blocks` lines the blocks up in a random order, cuts the line into
windows and permutes the samples of each window, so that a reader needs one window at a time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from mixfeed_server.order.hashing import Ints, hash_counters, make_key, subkeys
from mixfeed_server.order.permutation import permute

ShuffleKind = Literal["full", "blocks", "none"]

# Labels of the keys that `blocks` derives from an epoch's key.
_LINE, _WINDOWS = 2**32, 2**32 + 1


@dataclass(frozen=True, eq=False)
class Blocks:
    edges: Ints
    """Where each block starts, then the dataset's size. Strictly increasing."""

    per_window: int
    """The most blocks in one window."""


@dataclass(frozen=True)
class Shuffle:
    """How one dataset is shuffled."""

    name: str
    size: int
    kind: ShuffleKind
    blocks: Blocks | None = None


class Shuffler:
    """Shuffles many datasets in one pass of NumPy calls, so a wide mix costs no more."""

    def __init__(self, seed: int, shuffles: Sequence[Shuffle]) -> None:
        self._keys = np.array([make_key("shuffle", seed, s.name) for s in shuffles], np.uint64)
        self._sizes = np.array([s.size for s in shuffles], np.int64)
        # One window that holds every block is a full shuffle.
        self._blocks = {
            number: s.blocks
            for number, s in enumerate(shuffles)
            if s.kind == "blocks" and s.blocks and len(s.blocks.edges) - 1 > s.blocks.per_window
        }
        self._by_blocks = np.isin(np.arange(len(shuffles)), list(self._blocks))
        self._is_full = np.array([s.kind != "none" for s in shuffles]) & ~self._by_blocks
        self._line = lru_cache(maxsize=3 * len(self._blocks))(self._make_line)

    def locate(self, datasets: Ints, draws: Ints) -> tuple[Ints, Ints]:
        """Return the epoch and the index in its dataset of each draw."""
        sizes = self._sizes[datasets]
        epochs, indices = np.divmod(draws, sizes)
        if (full := self._is_full[datasets]).any():
            keys = hash_counters(self._keys[datasets[full]], epochs[full])
            indices[full] = permute(indices[full], sizes[full], keys)
        for dataset, epoch, slots in self._passes_by_blocks(datasets, epochs):
            indices[slots] = self._line(dataset, epoch).locate(indices[slots])
        return epochs, indices

    def draws_of(self, dataset: int, epochs: Ints, indices: Ints) -> Ints:
        """Undo `locate`, for one dataset."""
        size, places = self._sizes[dataset], indices.copy()
        if self._is_full[dataset]:
            keys = hash_counters(self._keys[dataset], epochs)
            places = permute(indices, np.full(len(indices), size), keys, undo=True)
        for _, epoch, slots in self._passes_by_blocks(np.full(len(epochs), dataset), epochs):
            places[slots] = self._make_line(dataset, epoch).places_of(indices[slots])
        draws: Ints = epochs * size + places
        return draws

    def window(self, dataset: int, draw: int) -> tuple[range, list[range]]:
        """Return the draws of the window that holds this one, and the indices that they give."""
        size = int(self._sizes[dataset])
        epoch, place = divmod(draw, size)
        if dataset not in self._blocks:
            return range(epoch * size, (epoch + 1) * size), [range(size)]
        places, indices = self._line(dataset, epoch).window(place)
        return range(epoch * size + places.start, epoch * size + places.stop), indices

    def _passes_by_blocks(self, datasets: Ints, epochs: Ints) -> Iterator[tuple[int, int, Ints]]:
        for dataset in np.unique(datasets[self._by_blocks[datasets]]).tolist():
            slots = np.flatnonzero(datasets == dataset)
            for epoch in np.unique(epochs[slots]).tolist():
                yield dataset, epoch, slots[epochs[slots] == epoch]

    def _make_line(self, dataset: int, epoch: int) -> "_Line":
        (key,) = hash_counters(self._keys[dataset], np.array([epoch], np.int64))
        return _Line(self._blocks[dataset], key)


class _Line:
    """A dataset's blocks in the order of one pass."""

    def __init__(self, blocks: Blocks, key: np.uint64) -> None:
        count = len(blocks.edges) - 1
        keys = np.full(count, key)
        order = permute(np.arange(count), np.full(count, count), subkeys(keys, _LINE))
        self._first_indices = blocks.edges[order]
        self._edges = np.concatenate([[0], np.cumsum(np.diff(blocks.edges)[order])])
        # Windows are as even as can be, so that a pass does not end on a poorly mixed stub.
        windows = -(-count // blocks.per_window)
        self._window_edges = self._edges[np.arange(windows + 1) * count // windows]
        self._window_keys = hash_counters(subkeys(keys[:windows], _WINDOWS), np.arange(windows))

    def window(self, place: int) -> tuple[range, list[range]]:
        number = np.searchsorted(self._window_edges, place, side="right") - 1
        start, end = self._window_edges[number : number + 2]
        first, stop = np.searchsorted(self._edges, [start, end])
        blocks = zip(
            self._first_indices[first:stop], np.diff(self._edges[first : stop + 1]), strict=True
        )
        return range(start, end), [range(index, index + size) for index, size in blocks]

    def locate(self, places: Ints) -> Ints:
        places = self._within_windows(places, undo=False)
        turns = np.searchsorted(self._edges, places, side="right") - 1
        indices: Ints = self._first_indices[turns] + places - self._edges[turns]
        return indices

    def places_of(self, indices: Ints) -> Ints:
        by_index = np.argsort(self._first_indices)
        turns = by_index[np.searchsorted(self._first_indices[by_index], indices, side="right") - 1]
        places = self._edges[turns] + indices - self._first_indices[turns]
        return self._within_windows(places, undo=True)

    def _within_windows(self, places: Ints, undo: bool) -> Ints:
        windows = np.searchsorted(self._window_edges, places, side="right") - 1
        starts, ends = self._window_edges[windows], self._window_edges[windows + 1]
        moved: Ints = starts + permute(
            places - starts, ends - starts, self._window_keys[windows], undo
        )
        return moved
