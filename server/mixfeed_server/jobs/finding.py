"""Finds the steps that hold given samples, by running the order backwards."""

from dataclasses import dataclass

import numpy as np

from mixfeed import checks
from mixfeed.errors import InvalidArgument, NotFound
from mixfeed_server.jobs.engine import Engine
from mixfeed_server.jobs.job import View
from mixfeed_server.jobs.recipe import Ingredient, Spec
from mixfeed_server.jobs.sizes import check_divides

MAX_OCCURRENCES = 100_000

_HASHED_FOR_THE_NEXT = 2**26  # how far past the seal a stochastic job is searched unasked
_PASSES_FOR_THE_NEXT = 3  # the present one may have had the sample, and a skip may take the next


@dataclass(frozen=True)
class Occurrence:
    step: int
    rank: int
    slot: int
    epoch: int
    index: int
    is_sealed: bool


def dataset_number(engine: Engine, name: str) -> int:
    names = [each.name for each in engine.datasets]
    if name not in names:
        hint = checks.suggestion(name, names, "Its datasets")
        raise NotFound(f"Job {engine.job_id!r} has no dataset {checks.show(name)}. {hint}")
    return names.index(name)


def samples_holding(spec: Spec, dataset: Ingredient, items: range) -> range:
    """Return the samples that hold any of these records or tokens. Windows can overlap."""
    if not (spec.seq_len and items):
        return items
    first = max((items.start - spec.overlap) // spec.seq_len, 0)
    return range(first, min((items.stop - 1) // spec.seq_len + 1, dataset.samples))


def find(
    view: View,
    dataset: int,
    samples: range,
    start_step: int,
    stop_step: int | None,
    world_size: int,
) -> list[Occurrence]:
    head, _, engine = view
    course, end = engine.course, engine.end_step
    engine.check_step(checks.integer("start_step", start_step))
    if stop_step is not None:
        checks.integer("stop_step", stop_step, start_step)
    end_step = course.last_step + 1 if end is None else end
    unsealed = course.positions(max(min(head.seal + 1, end_step), start_step)).start
    later = range(unsealed, course.positions(end_step).start)
    near = later if course.spec.schedule == "exact" else later[:_HASHED_FOR_THE_NEXT]
    if stop_step is None and end is not None and near == later:
        stop_step = end
    start = course.positions(start_step).start
    if stop_step is not None:
        within = range(start, max(course.positions(min(stop_step, end_step)).start, start))
        return _search(view, dataset, samples, within, None, world_size)
    found = _search(view, dataset, samples, range(start, unsealed), None, world_size)
    return found + _search(view, dataset, samples, near, _PASSES_FOR_THE_NEXT, world_size)[:1]


def _search(
    view: View, dataset: int, samples: range, within: range, passes: int | None, world_size: int
) -> list[Occurrence]:
    head, _, engine = view
    course, size = engine.course, engine.datasets[dataset].samples
    low, high = (
        int(engine.stream.draws_before(edge)[dataset]) for edge in (within.start, within.stop)
    )
    every_epoch = range(low // size, -(-high // size))[:passes]
    if len(every_epoch) * len(samples) > MAX_OCCURRENCES:
        raise InvalidArgument(
            f"That is {len(samples):,} samples in {len(every_epoch):,} passes, and the most to "
            f"find at once is {MAX_OCCURRENCES:,}. Narrow it with start_step and stop_step."
        )
    if not (samples and every_epoch):
        return []
    epochs = np.repeat(np.arange(every_epoch.start, every_epoch.stop), len(samples))
    indices = np.tile(np.arange(samples.start, samples.stop), len(every_epoch))
    draws = engine.planner.shuffler.draws_of(dataset, epochs, indices)
    positions = engine.stream.positions_of(np.full(len(draws), dataset), draws, within)
    found = []
    for position, epoch, index in sorted(
        zip(positions.tolist(), epochs.tolist(), indices.tolist(), strict=True)
    ):
        step = course.step_of(position)
        if position in (whole_step := course.positions(step)):  # neither missed nor skipped
            check_divides(engine.job_id, len(whole_step), world_size, step)
            rank, slot = divmod(position - whole_step.start, len(whole_step) // world_size)
            found.append(Occurrence(step, rank, slot, epoch, index, step <= head.seal))
    return found
