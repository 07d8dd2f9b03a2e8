"""A job's history as people read it: in its own steps, whatever forks have skipped."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from mixfeed_server.jobs.course import Course
from mixfeed_server.jobs.log import Edit, Fork, Withdrawal, stage_id
from mixfeed_server.jobs.recipe import Change


@dataclass(frozen=True)
class HistoryEntry:
    kind: str
    at_step: int
    time: float
    note: str = ""
    weights: Mapping[str, int] = field(default_factory=dict)
    global_batch_size: int | None = None
    ramp_steps: int = 0
    batch_size_increment: int | None = None
    is_withdrawn: bool = False
    parent: str = ""
    skip_steps: int = 0
    max_steps: int | None = None


def history(course: Course) -> Iterator[HistoryEntry]:
    spec, created, steps = course.spec, course.recipe.time, {}

    def changed(kind: str, key: str, change: Change, time: float) -> HistoryEntry:
        steps[key] = course.skips.job_step(change.at_step)
        return HistoryEntry(
            kind,
            steps[key],
            time,
            change.note,
            change.weights,
            change.global_batch_size or None,
            change.ramp_steps,
            change.batch_size_increment or None,
            is_withdrawn=key not in course.changes,
        )

    yield HistoryEntry(
        "created", 0, created, "", spec.weights, spec.global_batch_size, max_steps=spec.max_steps
    )
    for number, stage in enumerate(spec.stages):
        yield changed("stage", stage_id(number), stage, created)
    for entry in course.log:
        match entry:
            case Edit():
                yield changed("edit", entry.id, entry.change, entry.time)
            case Withdrawal():
                yield HistoryEntry("withdrawal", steps[entry.withdraws], entry.time)
            case Fork():
                yield HistoryEntry(
                    "fork",
                    course.skips.job_step(entry.at_step),
                    entry.time,
                    entry.note,
                    parent=entry.parent,
                    skip_steps=entry.skip_steps,
                    max_steps=entry.max_steps,
                )
