"""Reads the samples that a plan names."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from mixfeed.errors import DatasetChanged
from mixfeed_server.datasets.library import Library
from mixfeed_server.datasets.reading.grouping import read_by_group, slots_by_group
from mixfeed_server.datasets.reading.reader import Reader
from mixfeed_server.jobs.planner import Plan
from mixfeed_server.jobs.recipe import Ingredient, Spec
from mixfeed_server.jobs.sizes import check_batch_bytes
from mixfeed_server.order.hashing import Ints

_Result = TypeVar("_Result")


class Samples(NamedTuple):
    """One batch's samples end to end, and where each of them ends."""

    data: bytes | memoryview
    ends: Ints
    document_starts: Ints | None = None  # in tokens, from the start of the batch


class Gatherer:
    def __init__(self, spec: Spec, datasets: Sequence[Ingredient], library: Library) -> None:
        self._datasets, self._library = datasets, library
        self._stride = spec.seq_len or 0
        self._width = self._stride + spec.overlap

    def gather(self, plan: Plan, dtype: str) -> list[Samples]:
        """Return the samples of each of the plan's steps."""
        return self._tokens(plan, dtype) if dtype else self._records(plan)

    def _tokens(self, plan: Plan, dtype: str) -> list[Samples]:
        steps, batch_size = plan.indices.shape
        tokens = np.empty((steps * batch_size, self._width), np.dtype(dtype).newbyteorder("<"))
        starts = plan.indices.ravel() * self._stride
        marked = []
        for number, rows in slots_by_group(plan.datasets.ravel()):
            marked += self._read(number, Reader.read_windows, starts[rows], tokens, rows)
        ends = np.arange(1, batch_size + 1) * tokens[0].nbytes
        batches = tokens.view(np.uint8).reshape(steps, -1)
        if not marked:
            return [Samples(batch.data, ends) for batch in batches]
        owners, places = np.divmod(np.sort(np.concatenate(marked)), batch_size * self._width)
        documents = np.split(places, owners.searchsorted(np.arange(1, steps)))
        return [
            Samples(batch.data, ends, each) for batch, each in zip(batches, documents, strict=True)
        ]

    def _records(self, plan: Plan) -> list[Samples]:
        records = read_by_group(
            plan.datasets.ravel(),
            plan.indices.ravel(),
            lambda number, indices: self._read(number, Reader.records, indices),
        )
        ends = np.fromiter(map(len, records), np.int64).reshape(plan.indices.shape).cumsum(axis=1)
        check_batch_bytes(int(ends[:, -1].sum()))
        size = ends.shape[1]
        return [
            Samples(b"".join(records[row * size : (row + 1) * size]), ends[row])
            for row in range(len(ends))
        ]

    def _read(self, number: int, read: Callable[..., _Result], *arguments: object) -> _Result:
        name, fingerprint = self._datasets[number].name, self._datasets[number].fingerprint
        try:
            return read(self._library.reader(name, fingerprint), *arguments)
        except DatasetChanged:
            # Another server may have recorded new paths for the same files.
            self._library.forget_reader(name, fingerprint)
        try:
            return read(self._library.reader(name, fingerprint), *arguments)
        except DatasetChanged as error:
            raise DatasetChanged(f"Dataset {name!r}: {error}") from None
