"""How a run is going: its pace, its mix and its ranks."""

import time
from dataclasses import dataclass

from mixfeed_server.jobs.budget import samples_in
from mixfeed_server.jobs.cursor import StoredCursor
from mixfeed_server.jobs.job import View
from mixfeed_server.jobs.pace import steps_per_second


@dataclass(frozen=True)
class DatasetStatus:
    name: str
    target_share: float
    actual_share: float
    samples: int
    passes: float


@dataclass(frozen=True)
class RankStatus:
    rank: int
    step: int | None
    lag: int


@dataclass(frozen=True)
class JobStatus:
    steps_per_second: float
    steps: int
    datasets: list[DatasetStatus]
    ranks: list[RankStatus]


def status(view: View, cursor: StoredCursor) -> JobStatus:
    head, _, engine = view
    course = engine.course
    steps = cursor.step if cursor.revision else max(cursor.step, head.seal + 1)
    steps = min(steps, course.last_step) if (end := engine.end_by(steps)) is None else end
    last = max(steps - 1, 0)
    phase = engine.stream.stretch_at(course.positions(last)[-1 if steps else 0]).phase
    since = course.skips.job_step(course.weighting.steady(course.skips.stream_step(last)).start)
    if engine.stream.can_end:
        since = min(max(since, course.step_of(phase.start)), last)  # a drop changes the mix too
    counts = samples_in(engine, range(steps)).tolist()
    recent = samples_in(engine, range(since, steps)).tolist()
    total_weight, total_recent = sum(phase.weights.values()), max(sum(recent), 1)
    datasets = [
        DatasetStatus(
            each.name, weight / total_weight, lately / total_recent, count, count / each.samples
        )
        for each, weight, lately, count in zip(
            engine.datasets, phase.weights.values(), recent, counts, strict=True
        )
    ]
    foremost = max([cursor.step, *cursor.reports.values()])
    ranks = [
        RankStatus(rank, cursor.reports.get(rank), foremost - cursor.reports.get(rank, cursor.step))
        for rank in range(cursor.world_size)
    ]
    return JobStatus(steps_per_second(cursor, time.time()), steps, datasets, ranks)
