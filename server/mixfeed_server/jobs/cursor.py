"""The rules of a job's cursor: the next step to be trained.

The cursor follows the slowest rank. When in doubt it stays behind, since a repeated step is
better than a skipped one.

A loader *joins* with its first report, and gets a ticket that makes it its rank's one reporter.
Joins and commits are numbered by `revision`. Every request says which revision its sender has
seen, and is refused if it was overtaken: a live sender tries again, and a late copy dies there.
"""

import enum
from typing import NamedTuple

from msgspec import field

from mixfeed_server.store.values import Value


class Outcome(enum.Enum):
    ACCEPTED = enum.auto()
    STALE = enum.auto()
    OVERRULED = enum.auto()
    SUPERSEDED = enum.auto()


class Answer(NamedTuple):
    outcome: Outcome
    revision: int
    ticket: int = 0


class StoredCursor(Value, frozen=True):
    step: int = 0
    revision: int = 0
    committed_at: int = 0  # the revision of the last commit
    overruled_at: int = 0  # of the last commit by a loader that does not report
    resized_at: int = 0  # the revision at which world_size was set
    world_size: int = 0
    tickets: dict[int, int] = field(default_factory=dict)
    """By rank: the revision at which its reporter joined."""
    reports: dict[int, int] = field(default_factory=dict)
    """By rank: its next step. A rank with none is at `step`."""
    trail: tuple[tuple[float, int], ...] = ()
    """Recent times, each with the step at which the cursor then was."""


class Cursor:
    """A stored cursor, opened for changes."""

    def __init__(self, stored: StoredCursor) -> None:
        self._step, self._revision = stored.step, stored.revision
        self._committed_at, self._resized_at = stored.committed_at, stored.resized_at
        self._overruled_at, self._world_size = stored.overruled_at, stored.world_size
        self._tickets, self._reports = dict(stored.tickets), dict(stored.reports)

    def stored(self) -> StoredCursor:
        return StoredCursor(
            step=self._slowest(),
            revision=self._revision,
            committed_at=self._committed_at,
            overruled_at=self._overruled_at,
            resized_at=self._resized_at,
            world_size=self._world_size,
            tickets=self._tickets,
            reports=self._reports,
        )

    def join(self, rank: int, world_size: int, step: int, seen: int) -> Answer:
        resizes = world_size != self._world_size
        overtaken_at = self._revision if resizes else self._tickets.get(rank, 0)
        if seen < max(self._committed_at, overtaken_at):
            return Answer(Outcome.STALE, self._revision)
        self._revision += 1
        if resizes or rank in self._reports:
            # A relaunch. Reports from the last launch would let the first rank back move the
            # cursor on before the others have read it, and the ranks would resume apart.
            self._step, self._reports = self._slowest(), {}
        if resizes:
            self._world_size, self._resized_at, self._tickets = world_size, self._revision, {}
        self._step = min(self._step, step)
        self._tickets[rank], self._reports[rank] = self._revision, step
        return Answer(Outcome.ACCEPTED, self._revision, self._revision)

    def report(self, rank: int, world_size: int, step: int, seen: int, ticket: int) -> Answer:
        holder = self._tickets.get(rank, 0)
        if ticket < max(holder, self._resized_at):
            return Answer(Outcome.SUPERSEDED, self._revision)
        if ticket != holder or world_size != self._world_size:
            return Answer(Outcome.STALE, self._revision)  # the store has lost the join
        if seen < self._overruled_at:
            return Answer(Outcome.OVERRULED, self._revision, ticket)
        self._reports[rank] = max(step, self._reports.get(rank, 0))
        return Answer(Outcome.ACCEPTED, self._revision, ticket)

    def commit(self, step: int, seen: int, by_reporter: bool) -> Answer:
        if seen < self._committed_at:
            # This very commit, or one that overlapped it and so may count as the later one.
            return Answer(Outcome.ACCEPTED, self._revision)
        if seen != self._revision:
            return Answer(Outcome.STALE, self._revision)
        self._revision += 1
        self._step, self._committed_at = step, self._revision
        self._reports = dict.fromkeys(self._reports, step)
        # A reporter's own report holds the cursor at its step. Anyone else needs a fence.
        if not by_reporter:
            self._overruled_at = self._revision
        return Answer(Outcome.ACCEPTED, self._revision)

    def _slowest(self) -> int:
        if self._reports and len(self._reports) == self._world_size:
            return max(self._step, min(self._reports.values()))
        return self._step
