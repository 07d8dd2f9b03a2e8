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
from mixfeed_server.jobs.parcel import Parcel
from mixfeed_server.jobs.planner import Plan
from mixfeed_server.jobs.recipe import Ingredient, Spec
from mixfeed_server.jobs.sizes import check_batch_bytes
from mixfeed_server.order.hashing import Ints


class Samples(NamedTuple):
    """Consecutive batches' samples end to end, and for each batch where its own lie."""

    parcel: Parcel
    stops: list[int]  # where it ends in the parcel
    ends: list[bytes]
    document_starts: list[bytes]

    def of_each_batch(self) -> list[memoryview]:
        return _cut(self.parcel.contents(), self.stops)


class Gatherer:
    def __init__(self, spec: Spec, datasets: Sequence[Ingredient], library: Library) -> None:
        self._datasets, self._library = datasets, library
        self._stride = spec.seq_len or 0
        self._width = self._stride + spec.overlap
        self._shelf = Shelf(len(datasets), self._reader)

    @property
    def part_count(self) -> int:
        return self._shelf.part_count

    def gather(self, plan: Plan, dtype: str) -> Samples:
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

    def _read(self, datasets: Ints, indices: Ints, dtype: str) -> Samples:
        return self._tokens(datasets, indices, dtype) if dtype else self._records(datasets, indices)

    def _tokens(self, datasets: Ints, indices: Ints, dtype: str) -> Samples:
        (steps, batch_size), kind = indices.shape, np.dtype(dtype).newbyteorder("<")
        ends = np.arange(1, batch_size + 1, dtype="<i8") * (self._width * kind.itemsize)
        stops = (np.arange(1, steps + 1) * ends[-1]).tolist()
        parcel = Parcel(stops[-1], indices.size)
        tokens = parcel.contents().view(kind).reshape(-1, self._width)
        marked = self._shelf.read_windows(datasets.ravel(), indices.ravel() * self._stride, tokens)
        documents = [b""] * steps
        if len(marked):
            owners, places = np.divmod(marked, batch_size * self._width)
            counts = owners.searchsorted(np.arange(1, steps + 1))
            documents = list(
                map(bytes, _cut(places.astype("<i4").view(np.uint8), (4 * counts).tolist()))
            )
        return Samples(parcel, stops, [ends.tobytes()] * steps, documents)

    def _records(self, datasets: Ints, indices: Ints) -> Samples:
        records = self._shelf.find_records(datasets.ravel(), indices.ravel())
        ends = records.lengths.reshape(indices.shape).cumsum(axis=1).astype("<i8", copy=False)
        stops = ends[:, -1].cumsum().tolist()
        parcel = Parcel(check_batch_bytes(stops[-1]), indices.size)
        records.read_into(parcel.contents(), records.lengths.cumsum() - records.lengths)
        return Samples(parcel, stops, [each.tobytes() for each in ends], [b""] * len(stops))

    def _reader(self, number: int) -> Reader:
        return self._library.reader(self._datasets[number].name, self._datasets[number].fingerprint)


def _cut(data: Bytes, stops: list[int]) -> list[memoryview]:
    whole = data.data
    return [whole[start:stop] for start, stop in itertools.pairwise([0, *stops])]
