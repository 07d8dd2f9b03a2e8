"""Reads the samples that a plan names."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from mixfeed.errors import DatasetChanged, InvalidArgument
from mixfeed_server.datasets.grouping import read_by_group, slots_by_group
from mixfeed_server.datasets.library import Library
from mixfeed_server.datasets.reader import Reader
from mixfeed_server.jobs.planner import Plan
from mixfeed_server.jobs.spec import Recipe
from mixfeed_server.order.hashing import Ints

MAX_BATCH_BYTES = 2**30  # a protobuf message cannot pass 2 GiB

_Result = TypeVar("_Result")


class Samples(NamedTuple):
    """One batch's samples end to end, and where each of them ends."""

    data: bytes | memoryview
    ends: Ints


class Gatherer:
    def __init__(self, recipe: Recipe, library: Library) -> None:
        self._recipe, self._library = recipe, library
        self.dtype = recipe.dtype()
        spec = recipe.spec
        self._width = (spec.seq_len or 0) + spec.overlap
        self._token_type = np.dtype(self.dtype or "u1").newbyteorder("<")
        record_bytes = sum(spec.weights[each.name] * each.sample_bytes for each in recipe.datasets)
        self.sample_bytes = self._width * self._token_type.itemsize or max(
            1, record_bytes // sum(spec.weights.values())
        )
        """Exact for tokens, and an average for records."""

    def gather(self, plan: Plan) -> list[Samples]:
        """Return the samples of each of the plan's steps."""
        _check_size(plan.indices.shape[1] * self.sample_bytes)
        return self._tokens(plan) if self.dtype else self._records(plan)

    def _tokens(self, plan: Plan) -> list[Samples]:
        steps, batch_size = plan.indices.shape
        tokens = np.empty((steps * batch_size, self._width), self._token_type)
        starts = plan.indices.ravel() * (self._recipe.spec.seq_len or 0)
        for number, rows in slots_by_group(plan.datasets.ravel()):
            self._read(number, Reader.read_windows, starts[rows], tokens, rows)
        ends = np.arange(1, batch_size + 1) * self.sample_bytes
        return [Samples(batch.data, ends) for batch in tokens.view(np.uint8).reshape(steps, -1)]

    def _records(self, plan: Plan) -> list[Samples]:
        records = read_by_group(
            plan.datasets.ravel(),
            plan.indices.ravel(),
            lambda number, indices: self._read(number, Reader.records, indices),
        )
        ends = np.fromiter(map(len, records), np.int64).reshape(plan.indices.shape).cumsum(axis=1)
        _check_size(int(ends[:, -1].sum()))
        size = ends.shape[1]
        return [
            Samples(b"".join(records[row * size : (row + 1) * size]), ends[row])
            for row in range(len(ends))
        ]

    def _read(self, number: int, read: Callable[..., _Result], *arguments: object) -> _Result:
        name, fingerprint = (
            self._recipe.datasets[number].name,
            self._recipe.datasets[number].fingerprint,
        )
        try:
            return read(self._library.reader(name, fingerprint), *arguments)
        except DatasetChanged:
            # Another server may have recorded new paths for the same files.
            self._library.forget_reader(name, fingerprint)
        try:
            return read(self._library.reader(name, fingerprint), *arguments)
        except DatasetChanged as error:
            raise DatasetChanged(f"Dataset {name!r}: {error}") from None


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_BATCH_BYTES:
        raise InvalidArgument(
            f"One rank's batch would take {byte_count:,} bytes, and the most is "
            f"{MAX_BATCH_BYTES:,}. Use a larger world_size, or a smaller batch."
        )
