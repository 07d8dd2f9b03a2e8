"""Makes and withdraws edits. Both change only steps above the seal."""

import time
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from mixfeed import checks
from mixfeed.errors import InvalidArgument, NotFound, StepSealed, Unavailable
from mixfeed_server import mix
from mixfeed_server.jobs import spec as specs
from mixfeed_server.jobs.course import Course, winners
from mixfeed_server.jobs.engine import Engine
from mixfeed_server.jobs.job import Job
from mixfeed_server.jobs.log import Edit, Entry, Withdrawal
from mixfeed_server.jobs.recipe import Change
from mixfeed_server.jobs.shuffling import make_ingredients
from mixfeed_server.jobs.sizes import check_all
from mixfeed_server.order import ENDLESS


def edit(
    job: Job, request: specs.ChangeRequest, request_id: str, world_size: int | None = None
) -> int:
    """Return the first step that has the edit."""
    while True:
        head, _, engine = job.reread()
        course = engine.course
        if isinstance(done := _entry(course, request_id), Edit):
            return course.skips.job_step(done.change.at_step)
        draft = _draft(engine, request, head.seal, request_id)
        if (step := _in_force_since(course, draft.change, request.at_step is None)) is not None:
            return step
        if (
            request.at_step is not None
            and request.at_step <= head.seal
            and _was_made(course, draft.change)
        ):
            return request.at_step
        step = _open_step(engine, request.at_step, head.seal)
        _check_sizes(job, course.extended([draft], is_new=True), draft.change, step, world_size)
        fingerprints = {each.name: each.fingerprint for each in draft.datasets}
        if fingerprints and not job.library.catalog.add_uses(job.job_id, job.uid, fingerprints):
            continue
        made = job.append(engine, partial(_placed, engine, draft, request.at_step))
        if isinstance(made, Edit):
            with suppress(Unavailable):  # the edit stands, and marks only save time
                job.leave_marks()
            return course.skips.job_step(made.change.at_step)


def withdraw(job: Job, step: int, request_id: str) -> None:
    while not _entry((engine := job.reread().engine).course, request_id):
        course = engine.course
        steps = {
            key: course.skips.job_step(change.at_step) for key, change in course.changes.items()
        }
        keys = [key for key in steps if steps[key] == checks.integer("at_step", step)]
        if not keys:
            others = checks.listed(map(str, sorted(set(steps.values()), reverse=True)))
            raise NotFound(
                f"Job {job.job_id!r} has no edit at step {step}. "
                f"Steps that have one: {others or 'none'}."
            )
        key = max(reversed(keys), key=lambda key: course.changes[key].at_step)
        entry = Withdrawal(id=request_id, time=time.time(), withdraws=key)
        _check_unsealed(job.job_id, step, job.head.seal, "withdraw the edit there")
        _check_sizes(job, course.extended([entry]), course.changes[key], step, None)
        job.append(engine, partial(_still_open, job.job_id, entry, step))
    with suppress(Unavailable):
        job.leave_marks()


def propose(engine: Engine, request: specs.ChangeRequest, seal: int) -> Course:
    """Return the course that an edit would give."""
    draft = _draft(engine, request, seal, "proposal")
    _open_step(engine, request.at_step, seal)
    return engine.course.extended([draft], is_new=True)


def _draft(engine: Engine, request: specs.ChangeRequest, seal: int, request_id: str) -> Edit:
    course, library = engine.course, engine.library
    if request.weights:
        mix.parse_weights(request.weights, lambda name: 1)
    step = seal + 1 if request.at_step is None else checks.integer("at_step", request.at_step)
    new = request.weights.keys() - course.ingredients.keys()
    # How much cache a new dataset may count on depends on all the others.
    names = specs.checked_names({*course.ingredients, *new}) if new else []
    added = (
        make_ingredients(course.spec, library.catalog.datasets(names), new, library) if new else ()
    )
    samples = {each.name: each.samples for each in (*course.ingredients.values(), *added)}
    engine.check_step(step)
    change = specs.make_change(request, course.skips.stream_step(step), samples)
    return Edit(id=request_id, time=time.time(), change=change, datasets=added)


def _entry(course: Course, request_id: str) -> Entry | None:
    checks.name("request_id", request_id)
    return next((entry for entry in course.log if entry.id == request_id), None)


def _in_force_since(course: Course, change: Change, any_step: bool) -> int | None:
    """Every rank may make the same edit, and a relaunched program makes its edits again."""
    first = 0 if any_step else change.at_step
    reweight, resize = winners(
        each for each in course.changes.values() if first <= each.at_step <= change.at_step
    )
    steps = []
    if change.weights:
        if not reweight or reweight.reweighting() != change.reweighting():
            return None
        steps.append(reweight.at_step)
    if change.global_batch_size:
        if not resize or resize.resizing() != change.resizing():
            return None
        steps.append(resize.at_step)
    return course.skips.job_step(max(steps))


def _was_made(course: Course, change: Change) -> bool:
    """A later edit of the step may have won, which a relaunched program will make next."""
    return any(replace(each, note=change.note) == change for each in course.changes.values())


def _placed(engine: Engine, draft: Edit, at_step: int | None, seal: int) -> Edit:
    stream_step = engine.course.skips.stream_step(_open_step(engine, at_step, seal))
    return replace(draft, change=replace(draft.change, at_step=stream_step))


def _still_open(job_id: str, entry: Withdrawal, step: int, seal: int) -> Withdrawal:
    _check_unsealed(job_id, step, seal, "withdraw the edit there")
    return entry


def _open_step(engine: Engine, at_step: int | None, seal: int) -> int:
    """Return the step of an edit, if the job gets there and has not handed it out."""
    step = seal + 1 if at_step is None else at_step
    if (end := engine.end_by(seal)) is not None:
        raise StepSealed(
            f"Job {engine.job_id!r} has ended after {end:,} steps, and a reader has been told so. "
            "To go on, or to change a step, fork it: `mixfeed job fork`, or fork_job()."
        )
    _check_unsealed(engine.job_id, step, seal, "edit it there")
    if (end := engine.end_by(step)) is not None:
        # Where only part of a step was left, an edit of that step may yet fill it.
        start = engine.course.positions(step).start
        is_reached = not start or not engine.stream.stretch_at(start - 1).is_end
        if not is_reached or step >= (engine.course.max_steps or step + 1):
            raise InvalidArgument(
                f"at_step={step} is never reached: job {engine.job_id!r} ends after {end:,} steps."
            )
    return step


def _check_unsealed(job_id: str, step: int, seal: int, purpose: str) -> None:
    if step <= seal:
        raise StepSealed(
            f"Step {step} of job {job_id!r} was handed out, so it is too late to {purpose}. "
            f"The earliest step that can change is {seal + 1}. To change the past, fork the job at "
            f"step {step}: `mixfeed job fork`, or fork_job()."
        )


def _check_sizes(
    job: Job, course: Course, change: Change, step: int, world_size: int | None
) -> None:
    """A batch size that the running trainers cannot share would stop them."""
    if not change.global_batch_size:
        return
    later = (
        c.at_step
        for c in course.changes.values()
        if c.global_batch_size and c.at_step > change.at_step
    )
    steps = range(step, course.skips.job_step(min(later, default=ENDLESS)))
    present = {job.head.world_size, job.read_cursor().world_size} - {0}
    for size in sorted(present) if world_size is None else [world_size]:
        try:
            check_all(job.job_id, course, steps, size)
        except InvalidArgument as error:
            hint = " If the run will be resized by then, make an edit with its new world_size."
            raise InvalidArgument(f"{error}{hint * (world_size is None)}") from None
