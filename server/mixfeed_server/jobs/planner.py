"""Says which sample stands at each position of a job, many steps at a time for all its ranks."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mixfeed_server.jobs.spec import Ingredient, Recipe
from mixfeed_server.lru import Lru
from mixfeed_server.order.hashing import Ints
from mixfeed_server.order.phases import Phase
from mixfeed_server.order.shuffle import Blocks, Shuffle, Shuffler
from mixfeed_server.order.slicing import Slicing

# Planning takes some hundreds of NumPy calls, whether for one position or for thousands.
_POSITIONS_PER_PLAN = 8192


class Plan(NamedTuple):
    """Arrays of one shape: a row per step, and a column per sample."""

    datasets: Ints
    draws: Ints
    epochs: Ints
    indices: Ints


class Planner:
    def __init__(self, recipe: Recipe, phase_at: Callable[[int], Phase]) -> None:
        self.slicing = Slicing(recipe.spec.offset, recipe.spec.global_batch_size)
        self._phase_at = phase_at
        self.shuffler = Shuffler(recipe.spec.seed, [_shuffle(each) for each in recipe.datasets])
        self._steps_per_plan = max(1, _POSITIONS_PER_PLAN // self.slicing.global_batch_size)
        self._plans: Lru[int, Plan] = Lru(4 if self._steps_per_plan == 1 else 16)
        self._locks = [threading.Lock() for _ in range(8)]

    def plan(self, steps: range, rank: int, world_size: int) -> Plan:
        """Return a rank's samples for the first of the steps, and for as many more as come free."""
        number, row = divmod(steps.start, self._steps_per_plan)
        with self._locks[number % len(self._locks)]:
            plan = self._plans.get(number) or self._plans.put(number, self._make(number))
        share = self.slicing.share(rank, world_size)
        return Plan(*(array[row : row + len(steps), share] for array in plan))

    def _make(self, number: int) -> Plan:
        first_step = number * self._steps_per_plan
        start = self.slicing.first_position(first_step)
        positions = range(start, self.slicing.first_position(first_step + self._steps_per_plan))
        datasets, draws = self._phase_at(start).assign(positions)
        arrays = (datasets, draws, *self.shuffler.locate(datasets, draws))
        return Plan(*(array.reshape(self._steps_per_plan, -1) for array in arrays))


def _shuffle(dataset: Ingredient) -> Shuffle:
    blocks = Blocks(np.array(dataset.block_edges, np.int64), dataset.blocks_per_window)
    return Shuffle(dataset.name, dataset.samples, dataset.shuffle, blocks)
