"""A loader whose batches are tensors, and which PyTorch's own loaders can wrap."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import Any, NoReturn, Self

import torch
from torch.utils.data import IterableDataset

from mixfeed import checks
from mixfeed.batch import Batch
from mixfeed.client import Client
from mixfeed.errors import InvalidArgument, MixfeedError
from mixfeed.torch.misuse import NO_WORKERS, check_not_in_worker, check_reader
from mixfeed.torch.tensors import Pinner, to_tensors


class TorchLoader(IterableDataset[Any]):
    """One rank's batches, already sharded, shuffled and batched. Iterate over it directly.

    It is a `Stateful` for torch.distributed.checkpoint, with the same state on every rank.

    Args:
        client: The connection to use.
        job_id: The job to read.
        collate: Turns a `Batch` into what the loop gets, on a background thread. The default is
            `to_tensors` for tokens and `Batch.records` for records.
        micro_batch_size: Each step then comes as a list of micro-batches of at most this many
            samples, each collated on its own.
        pin_memory: The default is to pin if there is a GPU.
        rank, world_size, group, mesh_dim, start_step, prefetch, auto_commit: As for
            `Client.loader`.
    """

    @checks.known_options
    def __init__(
        self,
        client: Client,
        job_id: str,
        *,
        collate: Callable[[Batch], Any] | None = None,
        micro_batch_size: int | None = None,
        pin_memory: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        mesh_dim: str | Sequence[str] | None = None,
        start_step: int | None = None,
        prefetch: int | None = None,
        auto_commit: bool | None = None,
    ) -> None:
        check_not_in_worker()
        if not isinstance(client, Client):
            raise InvalidArgument(f"client={checks.show(client)} is not a mixfeed.Client.")
        must_pin = (
            torch.cuda.is_available()
            if pin_memory is None
            else checks.boolean("pin_memory", pin_memory)
        )
        if must_pin and not torch.accelerator.is_available():
            raise InvalidArgument("pin_memory=True needs a GPU, and torch finds none.")
        self._pinner = Pinner() if must_pin else None
        prepare = partial(
            _prepare,
            checks.function("collate", _usual_collate if collate is None else collate),
            checks.optional_integer("micro_batch_size", micro_batch_size, 1),
            self._pinner,
        )
        self._loader = client.loader(
            job_id,
            rank,
            world_size=world_size,
            group=group,
            mesh_dim=mesh_dim,
            start_step=start_step,
            prefetch=prefetch,
            auto_commit=auto_commit,
            collate=prepare,
        )
        self.job_id, self.rank, self.world_size = job_id, self._loader.rank, self._loader.world_size

    @property
    def step(self) -> int:
        """The step of the next batch."""
        return self._loader.step

    @property
    def seconds_waited(self) -> float:
        """How long training has spent waiting for batches, the first included."""
        return self._loader.seconds_waited

    def __iter__(self) -> Iterator[Any]:
        check_not_in_worker()
        return _Batches(self)

    def __next__(self) -> Any:
        check_not_in_worker()
        if self._pinner:
            self._pinner.follow_this_thread()
        return next(self._loader)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state_dict)

    def commit(self) -> None:
        self._loader.commit()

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
        self._loader.__exit__(kind, error, traceback)

    def __reduce__(self) -> NoReturn:
        raise MixfeedError(f"{NO_WORKERS} To checkpoint it, save its state_dict().")


class _Batches:
    """Checks its reader at the first batch, since Lightning hides an error from `iter()`."""

    def __init__(self, loader: TorchLoader) -> None:
        self._loader, self._is_checked = loader, False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._is_checked:
            check_reader()
            self._is_checked = True
        return next(self._loader)


def _prepare(
    collate: Callable[[Batch], Any], micro_batch_size: int | None, pin: Pinner | None, batch: Batch
) -> Any:
    collated = (
        list(map(collate, batch.split(micro_batch_size))) if micro_batch_size else collate(batch)
    )
    return pin(collated) if pin else collated


def _usual_collate(batch: Batch) -> Any:
    return to_tensors(batch) if hasattr(batch, "tokens") else batch.records()
