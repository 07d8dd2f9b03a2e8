"""mixfeed for Lightning. Only the names in `__all__` are public."""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from mixfeed import checks
from mixfeed.batch import Batch
from mixfeed.client import Client
from mixfeed.errors import InvalidArgument, StateMismatch
from mixfeed.torch import TorchLoader

# Lightning has two names, and a Trainer accepts only the classes of its own.
if "lightning" in sys.modules or (
    "pytorch_lightning" not in sys.modules and find_spec("lightning")
):
    from lightning.pytorch import LightningDataModule
else:
    from pytorch_lightning import LightningDataModule

__all__ = ["JobDataModule"]


class JobDataModule(LightningDataModule):
    """Feeds `Trainer.fit` from a job, one step per batch, and resumes with `ckpt_path`.

    It connects only once Lightning has started its processes.

    Args:
        job_id: The job to train on.
        validation_job_id: A job that each validation reads from its start.
        address, timeout: As for `Client`.
        start_step: Where a fit without a checkpoint starts. The default is 0, not the cursor.
        collate, pin_memory, prefetch: As for `TorchLoader`.
    """

    @checks.known_options
    def __init__(
        self,
        job_id: str,
        *,
        validation_job_id: str | None = None,
        address: str | None = None,
        timeout: float = 600,
        start_step: int | None = None,
        collate: Callable[[Batch], Any] | None = None,
        pin_memory: bool | None = None,
        prefetch: int | None = None,
    ) -> None:
        super().__init__()
        self._job_id = checks.name("job_id", job_id)
        self._address, self._timeout = address, timeout
        self._start_step = checks.optional_integer("start_step", start_step)
        self._options: dict[str, Any] = {
            "collate": collate,
            "pin_memory": pin_memory,
            "prefetch": prefetch,
        }
        self._state: dict[str, Any] = {}
        self._feed: _Feed | None = None
        self._opened = ExitStack()
        if validation_job_id is not None:
            self._validation_job_id = checks.name("validation_job_id", validation_job_id)
            # Set only here, since its mere presence hides the model's own val_dataloader.
            self.val_dataloader = self._validation_batches

    def train_dataloader(self) -> "_Feed":
        self.teardown("fit")
        training_step = inspect.signature(self.trainer.lightning_module.training_step)
        if "dataloader_iter" in training_step.parameters:
            raise InvalidArgument(
                "training_step takes dataloader_iter, which hides how many batches were trained. "
                "Let it take a batch."
            )
        progress = _batch_progress(self.trainer)
        state = self._state if progress.total.processed else {}
        if progress.total.processed and not state and self._start_step is None:
            raise StateMismatch(
                f"The checkpoint has no state for {type(self).__qualname__}, so its samples would "
                "be repeated. Use the class that it was saved with, or give start_step."
            )
        start_step = 0 if state else self._start_step or 0
        loader = self._opened.enter_context(self._open(self._job_id, start_step, may_report=True))
        if state:
            loader.load_state_dict(state["loader"])
            if unapplied := state["unapplied_batches"]:
                # Their gradients were not saved, so that accumulation starts over.
                progress.increment_by(-unapplied)
        self._feed = _Feed(loader, self.trainer)
        return self._feed

    def state_dict(self) -> dict[str, Any]:
        return self._feed.state() if self._feed else self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._feed, self._state = None, state_dict

    def teardown(self, stage: str) -> None:
        self._feed, self._state = None, self.state_dict()
        self._opened.close()

    def on_exception(self, exception: BaseException) -> None:
        self._feed, self._state = None, self.state_dict()
        self._opened.__exit__(type(exception), exception, exception.__traceback__)

    def _validation_batches(self) -> "_Passes":
        return _Passes(self._validation_pass)

    def _validation_pass(self) -> Iterator[Any]:
        with (
            self._open(self._validation_job_id, 0, may_report=False) as loader,
            suppress(StopIteration),
        ):
            while True:
                yield next(loader)  # a `for` would be refused, as Lightning is the reader

    @contextmanager
    def _open(self, job_id: str, start_step: int, *, may_report: bool) -> Iterator[TorchLoader]:
        trainer = self.trainer
        share = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        peers = trainer.world_size // share["num_replicas"]  # tensor-parallel ones are neighbours
        with (
            Client(self._address, timeout=self._timeout) as client,
            TorchLoader(
                client,
                job_id,
                rank=share["rank"],
                world_size=share["num_replicas"],
                start_step=start_step,
                auto_commit=may_report and trainer.global_rank % peers == 0,
                **self._options,
            ) as loader,
        ):
            yield loader


class _Passes:
    def __init__(self, one_pass: Callable[[], Iterator[Any]]) -> None:
        self._one_pass = one_pass

    def __iter__(self) -> Iterator[Any]:
        return self._one_pass()


class _Feed:
    """Hands batches to Lightning, and holds the state and the cursor at the last optimizer step."""

    def __init__(self, loader: TorchLoader, trainer: Any) -> None:
        self._batches, self._loader, self._trainer = loader, loader._loader, trainer
        self._applied: int = _batch_progress(trainer).total.processed
        # The place after that many batches, and after each that was handed out since.
        self._places = deque([self._loader._place])

    def __iter__(self) -> Iterator[Any]:
        self._catch_up()
        if len(self._places) > 1:  # a new epoch drops the batch that was read ahead
            self._loader.load_state_dict(self._loader.state_dict())
            self._places = deque([self._loader._place])
            self._applied = _batch_progress(self._trainer).total.processed
        return self._hand_out()

    def state(self) -> dict[str, Any]:
        self._catch_up()
        unapplied = _batch_progress(self._trainer).total.processed - self._applied
        return {"loader": self._loader.state_dict(), "unapplied_batches": unapplied}

    def _hand_out(self) -> Iterator[Any]:
        while True:
            self._catch_up()
            try:
                batch = next(self._batches)
            except StopIteration:
                self._trainer.should_stop = True  # or it runs empty epochs, perhaps for ever
                return
            self._places.append(self._loader._place)
            yield batch

    def _catch_up(self) -> None:
        trainer, progress = self._trainer, _batch_progress(self._trainer)
        epoch = progress.current
        # An epoch's last batch steps the optimizer, however few were accumulated.
        is_over = epoch.ready == epoch.processed and (
            progress.is_last_batch or epoch.ready == trainer.num_training_batches
        )
        accumulating = 0 if is_over else epoch.processed % trainer.accumulate_grad_batches
        while self._applied < progress.total.processed - accumulating:
            self._places.popleft()
            self._applied += 1
        self._loader._trained = self._places[0]


def _batch_progress(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.batch_progress
