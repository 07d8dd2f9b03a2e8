"""Says which sample stands at each position of a job, many steps at a time for all its ranks."""

import threading
from typing import NamedTuple

import numpy as np

from mixfeed_server.jobs.course import Course
from mixfeed_server.jobs.recipe import Ingredient
from mixfeed_server.jobs.stream import Stream
from mixfeed_server.lru import Lru
from mixfeed_server.order.hashing import Ints
from mixfeed_server.order.shuffle import Blocks, Shuffle, Shuffler
from mixfeed_server.order.slicing import share

# Planning takes some hundreds of NumPy calls, whether for one position or for thousands.
_POSITIONS_PER_PLAN = 8192
_MOST_PLANS = 3  # for one read, and fewer than are kept for the other ranks


class Plan(NamedTuple):
    """Arrays of one shape: a row per step, and a column per sample."""

    datasets: Ints
    draws: Ints
    epochs: Ints
    indices: Ints
    is_padding: Ints


class Planner:
    def __init__(self, course: Course, stream: Stream) -> None:
        self._course, self._stream = course, stream
        self.shuffler = Shuffler(course.spec.seed, list(map(_shuffle, course.datasets())))
        is_wide = max(course.global_batch_sizes()) > _POSITIONS_PER_PLAN
        self._plans: Lru[int, Plan] = Lru(4 if is_wide else 16)
        self._locks = [threading.Lock() for _ in range(7)]

    def plan(self, steps: range, rank: int, world_size: int) -> Plan:
        """Return a rank's samples for the first of the steps, and the others up to any change."""
        steady, size = self._course.steady(steps.start), self._course.global_batch_size(steps.start)
        count, columns = max(1, _POSITIONS_PER_PLAN // size), share(size, rank, world_size)
        start, stop, parts = steps.start, min(steps.stop, steady.stop), []
        for first in range(start - (start - steady.start) % count, stop, count)[:_MOST_PLANS]:
            with self._locks[first // count % len(self._locks)]:
                plan = self._plans.get(first) or self._plans.put(
                    first, self._make(range(first, min(first + count, steady.stop)), size)
                )
            parts.append([each[max(start - first, 0) : stop - first, columns] for each in plan])
        return Plan(
            *(parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True)))
        )

    def _make(self, steps: range, size: int) -> Plan:
        start = self._course.positions(steps.start).start
        datasets, draws = self._stream.assign(range(start, start + len(steps) * size))
        slots, in_last = np.arange(len(draws)), len(draws) % size
        whole = len(draws) - in_last
        if in_last:
            # Copies of real samples are fit for any collate function.
            padded = np.resize(slots[whole:], size if self._course.spec.last_batch == "pad" else 0)
            slots = np.append(slots[:whole], padded)
            datasets, draws = datasets[slots], draws[slots]
        is_padding = slots != np.arange(len(slots))
        arrays = (datasets, draws, *self.shuffler.locate(datasets, draws), is_padding)
        return Plan(*(array.reshape(-1, size) for array in arrays))


def _shuffle(dataset: Ingredient) -> Shuffle:
    blocks = Blocks(np.array(dataset.block_edges, np.int64), dataset.blocks_per_window)
    return Shuffle(dataset.name, dataset.samples, dataset.shuffle, blocks)
