"""Saved draw counts of a stochastic job, so that resuming scans only from the last mark."""

import threading
from contextlib import suppress
from dataclasses import replace

from mixfeed.errors import InvalidArgument, Unavailable
from mixfeed_server.jobs.stored import MARK, JobSpace
from mixfeed_server.lru import Lru
from mixfeed_server.order.phases import Phase
from mixfeed_server.order.stochastic import MAX_SCAN
from mixfeed_server.store.values import Value

SPACING = 2**22  # positions; a scan this long takes some tens of milliseconds

_MOST_UNSAVED = 16


class Mark(Value, frozen=True):
    draws: dict[str, int]


def as_marks(*phases: Phase) -> dict[str, Value]:
    return {f"{MARK}{phase.start}": Mark(draws=dict(phase.draws)) for phase in phases}


class Marks:
    def __init__(self, space: JobSpace, first: Phase) -> None:
        self._space, self._first = space, first
        self._recent: Lru[int, Phase] = Lru(16)
        self._unsaved: Lru[int, Phase] = Lru(_MOST_UNSAVED)
        self._scanning = threading.Lock()

    def phase_at(self, position: int) -> Phase:
        mark = position - position % SPACING
        if (phase := self._nearest_recent(position)).start < mark:
            # One long scan at a time, and a retry finds the result of the first try.
            with self._scanning:
                phase = self._reach(mark, position)
        return self._recent.put(position, phase.advance(position))

    def unsaved(self, sealed_position: int) -> list[Phase]:
        """Return new marks that the seal covers. One above it could be outdated by an edit."""
        return [phase for phase in self._unsaved.values() if phase.start <= sealed_position]

    def saved(self, phases: list[Phase]) -> None:
        for phase in phases:
            self._unsaved.discard(phase.start)

    def _nearest_recent(self, position: int) -> Phase:
        earlier = [phase for phase in self._recent.values() if phase.start <= position]
        return max(earlier, key=lambda phase: phase.start, default=self._first)

    def _reach(self, mark: int, position: int) -> Phase:
        phase = self._nearest_recent(position)
        # Near at hand, a stored mark only saves time: sealed steps outlast the store.
        with suppress(*[Unavailable] if position - phase.start <= MAX_SCAN else []):
            phase = self._stored_after(phase, position)
        if position - phase.start > MAX_SCAN:
            raise InvalidArgument(
                f"That step of job {self._space.job_id!r} is {position - phase.start:,} samples "
                f"past any that was served. The stochastic schedule must hash its way there, and "
                f"goes at most {MAX_SCAN:,} at once. The exact schedule has no such limit."
            )
        if phase.start < mark:
            phase = self._recent.put(mark, self._unsaved.put(mark, phase.advance(mark)))
        return phase

    def _stored_after(self, phase: Phase, position: int) -> Phase:
        starts = (int(key.removeprefix(MARK)) for key in self._space.keys(MARK))
        start = max((start for start in starts if start <= position), default=0)
        if start <= phase.start:
            return phase
        mark, _ = self._space.read(f"{MARK}{start}", Mark)
        return replace(self._first, start=start, draws=mark.draws)
