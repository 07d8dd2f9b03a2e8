"""Reads the samples that a plan names."""

from collections import defaultdict

import numpy as np

from mixfeed.errors import DatasetChanged, InvalidArgument
from mixfeed_server.datasets.library import Library
from mixfeed_server.jobs.planner import Plan
from mixfeed_server.jobs.spec import Ingredient, Recipe

MAX_BATCH_BYTES = 2**30  # a protobuf message cannot pass 2 GiB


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

    def gather(self, plan: Plan) -> list[list[bytes]]:
        """Return the samples of each of the plan's steps."""
        batch_size = plan.indices.shape[1]
        _check_size(batch_size * self.sample_bytes)
        indices = plan.indices.ravel().tolist()
        slots_by_dataset = defaultdict(list)
        for slot, number in enumerate(plan.datasets.ravel().tolist()):
            slots_by_dataset[number].append(slot)

        samples = [b""] * len(indices)
        for number, slots in slots_by_dataset.items():
            found = self._read(self._recipe.datasets[number], [indices[slot] for slot in slots])
            for slot, sample in zip(slots, found, strict=True):
                samples[slot] = sample
        _check_size(sum(map(len, samples)))
        return [samples[first : first + batch_size] for first in range(0, len(samples), batch_size)]

    def _read(self, dataset: Ingredient, indices: list[int]) -> list[bytes]:
        try:
            return self._read_once(dataset, indices)
        except DatasetChanged:
            # Another server may have recorded new paths for the same files.
            self._library.forget_reader(dataset.name, dataset.fingerprint)
        try:
            return self._read_once(dataset, indices)
        except DatasetChanged as error:
            raise DatasetChanged(f"Dataset {dataset.name!r}: {error}") from None

    def _read_once(self, dataset: Ingredient, indices: list[int]) -> list[bytes]:
        reader = self._library.reader(dataset.name, dataset.fingerprint)
        if seq_len := self._recipe.spec.seq_len:
            starts = [index * seq_len for index in indices]
            return reader.windows(starts, self._width, self._token_type)
        return reader.records(indices)


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_BATCH_BYTES:
        raise InvalidArgument(
            f"One rank's batch would take {byte_count:,} bytes, and the most is "
            f"{MAX_BATCH_BYTES:,}. Use a larger world_size, or a smaller batch."
        )
