"""The ways to be handed batches. All read first and seal second, so a failed read changes
nothing and no batch leaves before the seal covers it."""

from dataclasses import dataclass

from mixfeed import checks
from mixfeed.errors import InvalidArgument
from mixfeed_server.jobs.engine import Batches, Claim, Engine
from mixfeed_server.jobs.job import Job

MAX_STEPS_PAST_SEAL = 10_000

# A loader's window, plus the step that it is waiting for.
_MAX_WINDOW = checks.MAX_PREFETCH + 1


def one_batch(
    job: Job, step: int, rank: int, world_size: int | None, peek: bool, claim: Claim | None = None
) -> Batches:
    steps, world_size = range(step, step + 1), job.world_size(world_size)
    if peek:
        return engine_for_peeking(job, step).read(steps, rank, world_size, claim=claim)
    _check_near_seal(job, step)
    return job.hand_out(
        lambda engine: engine.read(steps, rank, world_size, look_ahead=True, claim=claim),
        step,
        by_loader=False,
    )


def engine_for_peeking(job: Job, step: int) -> Engine:
    """Past the seal that this server knows, another may have edited the step and served it."""
    view = job.view
    return (view if step <= view.head.seal else job.reread()).engine


@dataclass
class Feed:
    """Where one loader's stream stands."""

    rank: int
    world_size: int
    step: int
    history_hash: str
    identity: str

    def next_batches(self, job: Job, until_step: int, claim: Claim) -> Batches:
        def read(engine: Engine) -> Batches:
            engine.check_history(self.step, self.history_hash)
            checks.integer("until_step", until_step, self.step + 1, self.step + _MAX_WINDOW)
            sealed = range(self.step, min(until_step, job.head.seal + 1))
            steps = sealed or range(self.step, until_step)
            return engine.read(steps, self.rank, self.world_size, look_ahead=True, claim=claim)

        job.check_identity(self.identity)
        # The whole window is sealed at once, so that one write covers many batches.
        batches = job.hand_out(read, until_step - 1, by_loader=True)
        self.step = batches.steps.stop
        self.history_hash = batches.engine.course.history_hash(self.step)
        return batches


def _check_near_seal(job: Job, step: int) -> None:
    """One look far ahead must not freeze the future of a live run."""
    if job.head.has_had_loader and step > job.head.seal + MAX_STEPS_PAST_SEAL:
        head, _, engine = job.reread()
        if (end := engine.end_by(step)) is None:
            engine.check_step(step)
        if (step if end is None else end) > head.seal + MAX_STEPS_PAST_SEAL:
            raise InvalidArgument(
                f"step={step} is more than {MAX_STEPS_PAST_SEAL:,} steps past the seal "
                f"({head.seal}) of job {job.job_id!r}, and reading it would fix every "
                "step before it. Use peek=True to look without sealing."
            )
