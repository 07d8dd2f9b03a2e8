"""Reads the samples that a plan names."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mixfeed.errors import DatasetChanged
from mixfeed_server.datasets.library import Library
from mixfeed_server.datasets.reading.grouping import slots_by_group
from mixfeed_server.datasets.reading.reader import Reader
from mixfeed_server.datasets.reading.scattered_reads import Bytes
from mixfeed_server.datasets.reading.shelf import Shelf
from mixfeed_server.jobs.planner import Plan
from mixfeed_server.jobs.recipe import Ingredient, Spec
from mixfeed_server.jobs.sizes import check_batch_bytes
from mixfeed_server.order.hashing import Ints


class Samples(NamedTuple):
    """One batch's samples end to end, and where each of them ends."""

    data: memoryview
    ends: bytes  # as the protocol packs them, like the next
    document_starts: bytes = b""


class Gatherer:
    def __init__(self, spec: Spec, datasets: Sequence[Ingredient], library: Library) -> None:
        self._datasets, self._library = datasets, library
        self._stride = spec.seq_len or 0
        self._width = self._stride + spec.overlap
        self._shelf = Shelf(len(datasets), self._reader)

    def gather(self, plan: Plan, dtype: str) -> list[Samples]:
        """Return the samples of each of the plan's steps."""
        try:
            return self._read(plan.datasets, plan.indices, dtype)
        except DatasetChanged:
            self._shelf = Shelf(len(self._datasets), self._reader)
        # The same files may have been given new paths. If not, this finds the dataset to blame.
        for number, slots in slots_by_group(plan.datasets.ravel()):
            dataset = self._datasets[number]
            self._library.forget_reader(dataset.name, dataset.fingerprint)
            try:
                self._read(
                    plan.datasets.ravel()[None, slots], plan.indices.ravel()[None, slots], dtype
                )
            except DatasetChanged as error:
                raise DatasetChanged(f"Dataset {dataset.name!r}: {error}") from None
        return self._read(plan.datasets, plan.indices, dtype)

    def _read(self, datasets: Ints, indices: Ints, dtype: str) -> list[Samples]:
        return self._tokens(datasets, indices, dtype) if dtype else self._records(datasets, indices)

    def _tokens(self, datasets: Ints, indices: Ints, dtype: str) -> list[Samples]:
        steps, batch_size = indices.shape
        tokens = np.empty((steps * batch_size, self._width), np.dtype(dtype).newbyteorder("<"))
        marked = self._shelf.read_windows(datasets.ravel(), indices.ravel() * self._stride, tokens)
        ends = (np.arange(1, batch_size + 1) * tokens[0].nbytes).astype("<i8").tobytes()
        owners, places = np.divmod(marked, batch_size * self._width)
        documents = _cut(
            places.astype("<i4").view(np.uint8), 4 * owners.searchsorted(np.arange(1, steps + 1))
        )
        batches = _cut(
            tokens.view(np.uint8).ravel(), np.arange(1, steps + 1) * (tokens.nbytes // steps)
        )
        return [
            Samples(data, ends, bytes(each)) for data, each in zip(batches, documents, strict=True)
        ]

    def _records(self, datasets: Ints, indices: Ints) -> list[Samples]:
        records = self._shelf.find_records(datasets.ravel(), indices.ravel())
        ends = records.lengths.reshape(indices.shape).cumsum(axis=1).astype("<i8", copy=False)
        stops = records.lengths.cumsum()
        data = np.empty(check_batch_bytes(int(stops[-1])), np.uint8)
        records.read_into(data, stops - records.lengths)
        return [
            Samples(batch, own.tobytes())
            for batch, own in zip(_cut(data, ends[:, -1].cumsum()), ends, strict=True)
        ]

    def _reader(self, number: int) -> Reader:
        return self._library.reader(self._datasets[number].name, self._datasets[number].fingerprint)


def _cut(data: Bytes, stops: Ints) -> list[memoryview]:
    whole, edges = data.data, [0, *stops.tolist()]
    return [whole[start:stop] for start, stop in itertools.pairwise(edges)]
