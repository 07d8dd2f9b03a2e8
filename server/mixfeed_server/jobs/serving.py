"""The two ways to be handed batches. Both read first and seal second, so a failed read changes
nothing and no batch leaves before the seal covers it."""

from dataclasses import dataclass

from mixfeed import checks
from mixfeed_server.jobs.job import Batches, Job

# A loader's window, plus the step that it is waiting for.
_MAX_WINDOW = checks.MAX_PREFETCH + 1


def one_batch(job: Job, step: int, rank: int, world_size: int | None, peek: bool) -> Batches:
    world_size = job.check_rank(rank, world_size)
    if not peek:
        job.check_near_seal(step)
    batches = job.read(range(step, step + 1), rank, world_size, look_ahead=not peek)
    if not peek:
        job.seal(step, step, by_loader=False)
    return batches


@dataclass
class Feed:
    """Where one loader's stream stands."""

    rank: int
    world_size: int
    step: int
    history_hash: str
    uid: str

    def next_batches(self, job: Job, until_step: int) -> Batches:
        job.check_place(self.step, self.history_hash, self.uid)
        job.check_rank(self.rank, self.world_size)
        checks.integer("until_step", until_step, self.step + 1, self.step + _MAX_WINDOW)
        sealed = range(self.step, min(until_step, job.head.seal + 1))
        steps = sealed or range(self.step, until_step)
        batches = job.read(steps, self.rank, self.world_size, look_ahead=True)
        # The whole window is sealed at once, so that one write covers many batches.
        job.seal(batches.steps[-1], until_step - 1, by_loader=True)
        self.step = batches.steps.stop
        self.history_hash = job.history_hash(self.step)
        return batches
