"""Which positions of a job's global stream belong to a step and a rank."""

import math
from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import NamedTuple

from mixfeed_server.order import ENDLESS

_STEP, _POSITION = attrgetter("step"), attrgetter("position")


class _Leg(NamedTuple):
    """Steps of one size, up to the next leg."""

    step: int
    position: int
    size: int


class Slicing:
    def __init__(self, offset: int, global_batch_size: int) -> None:
        self._legs = [_Leg(0, offset, global_batch_size)]

    def copy(self) -> "Slicing":
        twin = Slicing(0, 1)
        twin._legs = self._legs.copy()
        return twin

    def resize(self, step: int, size: int, ramp_steps: int = 0, increment: int = 0) -> int:
        """Replace all from `step` on, and return how many sizes that takes.

        The default increment keeps every size divisible by whatever divides both ends.
        """
        old, position = self.size(step), self.first_position(step)
        del self._legs[bisect_left(self._legs, step, key=_STEP) :]
        kept, done = len(self._legs), 0
        increment = (increment or math.gcd(old, size)) * (1 if size > old else -1)
        stairs = -((old - size) // increment)
        while stairs and done < ramp_steps:
            stair = stairs * done // ramp_steps
            self._legs.append(leg := _Leg(step + done, position, old + stair * increment))
            done = -(-(stair + 1) * ramp_steps // stairs)
            position += (step + done - leg.step) * leg.size
        self._legs.append(_Leg(step + done, position, size))
        return len(self._legs) - kept

    def size(self, step: int) -> int:
        return self._leg(step).size

    def sizes(self, start: int, stop: int) -> dict[int, int]:
        """Return each size that these steps have, with the first step that has it."""
        first = bisect_right(self._legs, start, key=_STEP) - 1
        legs = self._legs[first : max(bisect_left(self._legs, stop, key=_STEP), first + 1)]
        return {leg.size: max(leg.step, start) for leg in reversed(legs)}

    def first_position(self, step: int) -> int:
        leg = self._leg(step)
        return leg.position + (step - leg.step) * leg.size

    def step_of(self, position: int) -> int:
        """Return the step that holds a position, which is negative below the offset."""
        leg = self._legs[max(bisect_right(self._legs, position, key=_POSITION) - 1, 0)]
        return leg.step + (position - leg.position) // leg.size

    def steady(self, step: int) -> range:
        """Return the steps around this one that have its size."""
        after = bisect_right(self._legs, step, key=_STEP)
        stop = self._legs[after].step if after < len(self._legs) else ENDLESS
        return range(self._legs[after - 1].step, stop)

    def _leg(self, step: int) -> _Leg:
        return self._legs[bisect_right(self._legs, step, key=_STEP) - 1]


def share(global_batch_size: int, rank: int, world_size: int) -> slice:
    """Return the rank's contiguous part of a step. `world_size` must divide the batch."""
    batch_size = global_batch_size // world_size
    return slice(rank * batch_size, (rank + 1) * batch_size)
