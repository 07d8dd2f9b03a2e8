"""A loader that stands where a prepared DataLoader would in an Accelerate loop."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, NoReturn, Self

from accelerate import Accelerator
from accelerate.utils import send_to_device

from mixfeed import checks
from mixfeed.batch import Batch
from mixfeed.client import Client
from mixfeed.errors import InvalidArgument, MixfeedError
from mixfeed.huggingface.inputs import causal_inputs
from mixfeed.huggingface.shares import micro_batches, open_share


class AccelerateLoader:
    """Yields each step as `gradient_accumulation_steps` micro-batches, on the process's device.

    It starts at step 0, and registers itself, so that `accelerator.load_state` makes it seek.

    Args:
        collate: Turns a micro-batch, a `Batch`, into what the loop gets. The default is the
            arguments of a Hugging Face causal model for tokens, and `Batch.records` for records.
        separate_documents: Keeps attention and labels within each document of a token row.
    """

    _state: dict[str, Any]  # before the step in hand
    _batch: Batch | None
    _parts: deque[Batch]
    _is_mid_step: bool

    @checks.known_options
    def __init__(
        self,
        accelerator: Accelerator,
        client: Client,
        job_id: str,
        *,
        collate: Callable[[Batch], Any] | None = None,
        separate_documents: bool = False,
    ) -> None:
        if not isinstance(accelerator, Accelerator):
            raise InvalidArgument(f"accelerator={checks.show(accelerator)} is no Accelerator.")
        if checks.boolean("separate_documents", separate_documents) and collate:
            raise InvalidArgument(
                "separate_documents=True has no effect on your own collate. "
                "Leave it out, and use batch.position_ids there."
            )
        usual = partial(_usual_collate, separate_documents)
        self._accelerator, self._collate = accelerator, checks.function("collate", collate or usual)
        config = accelerator.parallelism_config
        self._loader = open_share(client, job_id, accelerator, config.tp_size if config else 1)
        self._start_afresh()
        accelerator.register_for_checkpointing(self)

    @property
    def step(self) -> int:
        """The step of the next micro-batch: after an optimiser step, how many there have been."""
        step: int = self._state["step"]
        return step

    def __iter__(self) -> Iterator[Any]:
        """Not the loader itself, which `yield from` would close."""
        with suppress(StopIteration):
            while True:
                yield next(self)

    def __next__(self) -> Any:
        # Nothing is let go of before it is handed out, so a call that failed can be made again.
        if self._batch is None:
            self._batch = next(self._loader)
        if not self._is_mid_step:
            count = self._accelerator.gradient_accumulation_steps
            self._parts = deque(micro_batches(self._batch, count))
            # `accumulate` counts on from a checkpoint, which may have had another `count`.
            self._accelerator.step = 0
        inputs = send_to_device(self._collate(self._parts[0]), self._accelerator.device)
        self._parts.popleft()
        self._is_mid_step = True
        if not self._parts:
            self._start_afresh()
        return inputs

    def state_dict(self) -> dict[str, Any]:
        if self._is_mid_step:
            raise MixfeedError(
                f"Step {self.step} has {len(self._parts)} micro-batch(es) left, and a checkpoint "
                "holds no gradients. Save only when accelerator.sync_gradients is true."
            )
        return dict(self._state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state_dict)
        self._start_afresh()

    @property
    def dataset(self) -> NoReturn:
        """`skip_first_batches` asks for this first."""
        raise _NoDataLoader(
            "An AccelerateLoader is no DataLoader, and has no dataset. Leave out "
            "skip_first_batches: accelerator.load_state has already moved it to the right step."
        )

    def close(self) -> None:
        self._loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._batch is None:
            self._loader.__exit__(kind, error, traceback)
        self.close()  # a step that was left halfway does not count

    def _start_afresh(self) -> None:
        self._state, self._is_mid_step = self._loader.state_dict(), False
        self._batch, self._parts = None, deque()


class _NoDataLoader(MixfeedError, AttributeError):
    """Lets `hasattr(loader, "dataset")` answer."""


def _usual_collate(separate_documents: bool, batch: Batch) -> Any:
    if hasattr(batch, "tokens"):
        return causal_inputs(batch, separate_documents, shift_labels=True)
    return batch.records()
