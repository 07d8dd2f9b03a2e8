"""An open job: serves its steps, and keeps the seal above all that it has served."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from mixfeed import checks
from mixfeed.errors import InvalidArgument, StateMismatch, Unavailable
from mixfeed_server import mix
from mixfeed_server.datasets.library import Library
from mixfeed_server.jobs.cursor import StoredCursor
from mixfeed_server.jobs.cursor_writer import CursorWriter
from mixfeed_server.jobs.gathering import Gatherer, Samples
from mixfeed_server.jobs.lookahead import Lookahead
from mixfeed_server.jobs.marks import Marks, as_marks
from mixfeed_server.jobs.planner import Plan, Planner
from mixfeed_server.jobs.spec import Recipe, check_batch_bytes, check_world_size
from mixfeed_server.jobs.stored import CURSOR, HEAD, RECIPE, Head, JobSpace
from mixfeed_server.order import MAX_POSITION
from mixfeed_server.store.values import Value

MAX_STEPS_PAST_SEAL = 10_000

_PREFETCH_BYTES = 2**25
_BYTES_PER_READ = 2**23  # several small batches in one message cost far less than one in each


@dataclass(frozen=True)
class Batches:
    """One rank's batches of consecutive steps."""

    job: "Job"
    steps: range
    rank: int
    world_size: int
    plan: Plan
    samples: list[Samples]


class Job:
    def __init__(self, space: JobSpace, library: Library) -> None:
        self.job_id, self.uid, self._space = space.job_id, space.uid, space
        self.recipe, _ = space.read(RECIPE, Recipe)
        self._recipe_hash = self.recipe.hash()
        self._head_lock = threading.Lock()
        self.store_is_down = False
        self.head, self._raw_head = space.read(HEAD, Head)

        spec = self.recipe.spec
        phase = mix.first_phase(spec.schedule, spec.weights, spec.seed)
        self._marks = Marks(space, phase)
        is_stochastic = spec.schedule == "stochastic"
        self._planner = Planner(
            self.recipe, self._marks.phase_at if is_stochastic else phase.advance
        )
        self.slicing = self._planner.slicing
        self._gatherer = Gatherer(self.recipe, library)
        self.dtype, self._sample_bytes = self._gatherer.dtype, self.recipe.sample_bytes()
        self._lookahead = Lookahead(self.recipe, self._planner.shuffler, library)
        self.prefetch_bytes = _PREFETCH_BYTES
        if any(dataset.shuffle == "blocks" for dataset in self.recipe.datasets):
            self.prefetch_bytes = min(_PREFETCH_BYTES, library.cache_capacity // 8)
        self.cursor_writer = CursorWriter(space)

    def reread_head(self) -> None:
        with self._head_lock:
            self.head, self._raw_head = self._space.read(HEAD, Head)
        self.store_is_down = False

    def read_cursor(self) -> StoredCursor:
        return self._space.read(CURSOR, StoredCursor)[0]

    def history_hash(self, step: int) -> str:
        """Hash all that decides the steps before this one. Without edits, that is the recipe."""
        return self._recipe_hash

    def check_place(self, step: int, history_hash: str, uid: str = "") -> None:
        """Check where a reader says that it stands, which may be just past the last step."""
        self._check_step(step, self.slicing.last_step + 1)
        if uid and uid != self.uid:
            raise StateMismatch(
                f"Job {self.job_id!r} was deleted and made again while this loader was open. "
                "Open a new loader."
            )
        if history_hash and history_hash != self.history_hash(step):
            raise StateMismatch(
                f"Job {self.job_id!r} does not have the history that was read up to step {step}: "
                f"its hash there is {self.history_hash(step)}, not {checks.show(history_hash)}. "
                "The state is from another job, or this one was deleted and made again with "
                "another spec or other data. To go on regardless, open a loader with start_step."
            )

    def check_rank(self, rank: int, world_size: int | None) -> int:
        """Return the world size, which is the job's default if none is given."""
        world_size = self.head.world_size if world_size is None else world_size
        mix.check_rank(rank, check_world_size(self.job_id, self.recipe.spec, world_size))
        check_batch_bytes(self._batch_bytes(world_size))
        return world_size

    def check_near_seal(self, step: int) -> None:
        """One look far ahead must not freeze the future of a live run."""
        self._check_step(step, self.slicing.last_step)
        if self.head.has_had_loader and step > self.head.seal + MAX_STEPS_PAST_SEAL:
            self.reread_head()
            if step > self.head.seal + MAX_STEPS_PAST_SEAL:
                raise InvalidArgument(
                    f"step={step} is more than {MAX_STEPS_PAST_SEAL:,} steps past the seal "
                    f"({self.head.seal}) of job {self.job_id!r}, and reading it would fix every "
                    "step before it. Use peek=True to look without sealing."
                )

    def read(self, steps: range, rank: int, world_size: int, look_ahead: bool = False) -> Batches:
        """Read the first of the steps, and as many more as fit in one message. Seals nothing."""
        self._check_step(steps.start, self.slicing.last_step)
        batch_bytes = self._batch_bytes(world_size)
        most = min(
            max(1, min(_BYTES_PER_READ, self.prefetch_bytes) // batch_bytes),
            self.slicing.last_step + 1 - steps.start,
        )
        plan = self._planner.plan(steps[:most], rank, world_size)
        if look_ahead:
            self._lookahead.prepare(plan)
        samples = self._gatherer.gather(plan)
        return Batches(self, steps[: len(samples)], rank, world_size, plan, samples)

    def seal(self, served: int, asked: int, by_loader: bool) -> None:
        """Raise the seal to the step asked for and `seal_ahead` more. It has to cover only the
        step being served, so sealed steps go on while the store is down."""
        if served <= self.head.seal and self.store_is_down:
            return
        try:
            self._raise_seal(
                min(asked + self.recipe.spec.seal_ahead, self.slicing.last_step), by_loader
            )
        except Unavailable:
            self.store_is_down = True
            if served > self.head.seal:
                raise

    def set_world_size(self, world_size: int) -> None:
        while (head := self.head).world_size != world_size:
            self._replace_head(head, replace(head, world_size=world_size), {})

    def _raise_seal(self, seal: int, by_loader: bool) -> None:
        while self.head.seal < seal or by_loader > self.head.has_had_loader:
            head = self.head
            raised = replace(
                head, seal=max(seal, head.seal), has_had_loader=by_loader or head.has_had_loader
            )
            marks = self._marks.unsaved(self.slicing.first_position(raised.seal))
            if self._replace_head(head, raised, as_marks(*marks)):
                self._marks.saved(marks)

    def _replace_head(self, old: Head, new: Head, along: Mapping[str, Value]) -> bool:
        with self._head_lock:
            if self.head is not old:
                return False
            if raw := self._space.swap(HEAD, self._raw_head, {HEAD: new, **along}):
                self.head, self._raw_head = new, raw
                return True
        self.reread_head()
        return False

    def _batch_bytes(self, world_size: int) -> int:
        return self._sample_bytes * (self.slicing.global_batch_size // world_size)

    def _check_step(self, step: int, last: int) -> None:
        if checks.integer("step", step) > last:
            raise InvalidArgument(
                f"step={step} is out of range: job {self.job_id!r} reaches the last position "
                f"({MAX_POSITION:,}) at step {self.slicing.last_step}."
            )
