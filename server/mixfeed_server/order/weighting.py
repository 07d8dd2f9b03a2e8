"""Which weights a step has: stages, and linear ramps from one to the next."""

from bisect import bisect_right
from collections.abc import Mapping
from operator import attrgetter
from typing import NamedTuple

from mixfeed_server.order import ENDLESS
from mixfeed_server.order.weights import whole_weights

# Each stair is a phase, and phases are worked out one after the other.
MOST_STAIRS = 10_000

Weights = Mapping[str, int]


class _Stage(NamedTuple):
    step: int
    weights: Weights
    ramp_steps: int
    ramp_from: Weights


class Weighting:
    def __init__(self, weights: Weights) -> None:
        self._stages = [_Stage(0, weights, 0, {})]

    def copy(self) -> "Weighting":
        twin = Weighting({})
        twin._stages = self._stages.copy()
        return twin

    def reweight(self, step: int, weights: Weights, ramp_steps: int = 0) -> int:
        """Replace all from `step` on, which only grows. Return how many phases that takes."""
        self._stages.append(_Stage(step, weights, ramp_steps, self.at(step) if ramp_steps else {}))
        return 1 + min(ramp_steps, MOST_STAIRS)

    @property
    def first(self) -> Weights:
        """The weights of the positions below the offset."""
        return self._stages[0].weights

    def at(self, step: int) -> Weights:
        stage = self._stages[self._after(step) - 1]
        if step - stage.step >= stage.ramp_steps:
            return stage.weights
        # A stair stands at the mean of the line over its steps, so that totals are the line's.
        stair, old, new = _stair(stage, step), stage.ramp_from, stage.weights
        done = stair.start + stair.stop - 1 - 2 * stage.step
        old_part = (2 * stage.ramp_steps - done) * sum(new.values())
        new_part = done * sum(old.values())
        return whole_weights(
            {
                name: old.get(name, 0) * old_part + new.get(name, 0) * new_part
                for name in {*old, *new}
            }
        )

    def steady(self, step: int) -> range:
        """Return the steps around this one that no stage or stair divides."""
        after = self._after(step)
        stage = self._stages[after - 1]
        stop = self._stages[after].step if after < len(self._stages) else ENDLESS
        if step - stage.step >= stage.ramp_steps:
            return range(stage.step + stage.ramp_steps, stop)
        stair = _stair(stage, step)
        return range(stair.start, min(stair.stop, stop))

    def _after(self, step: int) -> int:
        return bisect_right(self._stages, step, key=attrgetter("step"))


def _stair(stage: _Stage, step: int) -> range:
    stairs = min(stage.ramp_steps, MOST_STAIRS)
    number = (step - stage.step) * stairs // stage.ramp_steps
    start, stop = (stage.step - (-n * stage.ramp_steps // stairs) for n in (number, number + 1))
    return range(start, stop)
