"""Counts what a job serves of each dataset, without reading or listing any sample."""

import itertools
from dataclasses import dataclass

import numpy as np

from mixfeed import checks
from mixfeed_server.jobs.engine import Engine
from mixfeed_server.order import ENDLESS, MAX_POSITION
from mixfeed_server.order.hashing import Ints

_PERIODS = 120


@dataclass(frozen=True)
class DatasetPlan:
    name: str
    samples: int
    passes: float
    share: float
    repeats_at_step: int | None
    runs_out_at_step: int | None
    samples_by_period: list[int]


@dataclass(frozen=True)
class JobPlan:
    steps: int
    end_step: int | None
    is_estimate: bool
    datasets: list[DatasetPlan]
    period_edges: list[int]
    seq_len: int | None


def plan(engine: Engine, seal: int, steps: int | None) -> JobPlan:
    spec, end = engine.course.spec, engine.end_step
    if steps is None:
        steps = _usual_steps(engine, seal) if end is None else end
    else:
        engine.check_step(checks.integer("steps", steps, 1) - 1 if end is None else 0)
        steps = steps if end is None else min(steps, end)
    count = min(steps, _PERIODS)
    edges = [number * steps // max(count, 1) for number in range(count + 1)]
    periods = [samples_in(engine, range(*pair)) for pair in itertools.pairwise(edges)]
    by_period = np.array(periods, np.int64).reshape(count, len(engine.datasets)).T
    total = max(int(by_period.sum()), 1)

    sizes = [each.samples for each in engine.datasets]
    limits = [
        ENDLESS if spec.policy(each.name) == "repeat" else each.samples * spec.epochs(each.name)
        for each in engine.datasets
    ]
    repeats = _steps_of_draws(engine, sizes, end)
    # The last sample may lie in the step that was too short to serve.
    run_outs = _steps_of_draws(engine, [limit - 1 for limit in limits], engine.course.max_steps)
    datasets = [
        DatasetPlan(
            name=each.name,
            samples=(samples := sum(counts)),
            passes=samples / each.samples,
            share=samples / total,
            repeats_at_step=repeat,
            runs_out_at_step=run_out,
            samples_by_period=counts,
        )
        for each, counts, repeat, run_out in zip(
            engine.datasets, by_period.tolist(), repeats, run_outs, strict=True
        )
    ]
    return JobPlan(steps, end, spec.schedule == "stochastic", datasets, edges, spec.seq_len)


def samples_in(engine: Engine, steps: range) -> Ints:
    """Return how many samples each dataset has in these steps, less any padding."""
    course, counts = engine.course, np.zeros(len(engine.datasets), np.int64)
    for run in course.skips.kept(range(*map(course.skips.stream_step, (steps.start, steps.stop)))):
        counts -= engine.stream.draws_before(course.slicing.first_position(run.start))
        counts += engine.stream.draws_before(course.slicing.first_position(run.stop))
    return counts


def _usual_steps(engine: Engine, seal: int) -> int:
    course = engine.course
    changes = (course.skips.job_step(c.at_step + c.ramp_steps) for c in course.changes.values())
    last_mix = engine.stream.stretch_at(MAX_POSITION).phase.weights
    passes = _steps_of_draws(engine, [each.samples - 1 for each in engine.datasets], None)
    covered = [step or 0 for step, weight in zip(passes, last_mix.values(), strict=True) if weight]
    return min(max(seal, *covered, *changes), course.last_step) + 1


def _steps_of_draws(engine: Engine, draws: list[int], stop: int | None) -> list[int | None]:
    """Return the step of one draw of each dataset, or None where that is not below `stop`."""
    wanted = np.array([min(draw, ENDLESS) for draw in draws], np.int64)
    positions = engine.stream.positions_of(np.arange(len(draws)), wanted, range(MAX_POSITION))
    steps = (engine.course.step_of(each) if each >= 0 else ENDLESS for each in positions.tolist())
    return [step if step < (ENDLESS if stop is None else stop) else None for step in steps]
