"""Refuses readers that would repeat, lose or reshape a loader's batches without a word."""

import inspect
import traceback

from torch.utils.data import get_worker_info

from mixfeed.errors import MixfeedError

NO_WORKERS = (
    "A mixfeed loader cannot be read from DataLoader workers: each would repeat the others' "
    "samples. Use num_workers=0, or no DataLoader at all. It prefetches and collates on its own."
)

_ACCELERATE_LOADERS = "accelerate.data_loader"
_LIGHTNING_FETCHERS = ("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers")
_DATALOADER_FETCHERS = "torch.utils.data._utils.fetch"


def check_not_in_worker() -> None:
    if get_worker_info() is not None:
        raise MixfeedError(NO_WORKERS)


def check_reader() -> None:
    # No library tells a dataset who reads it, so only the call stack can.
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    for frame in reversed(frames):  # the outermost reader knows the fix
        module = frame.f_globals.get("__name__")
        if module == _ACCELERATE_LOADERS:
            raise MixfeedError(
                "A TorchLoader cannot be read through accelerator.prepare(DataLoader(...)), "
                "skip_first_batches or Trainer's train_dataset: they shard it again, read ahead "
                "or skip. Use AccelerateLoader or MixfeedTrainer from mixfeed.huggingface."
            )
        if module in _LIGHTNING_FETCHERS:
            raise MixfeedError(
                "Lightning's Trainer reads ahead, so with a TorchLoader each resume would lose a "
                "batch. Give it datamodule=mixfeed.lightning.JobDataModule(job_id) instead."
            )
        if module == _DATALOADER_FETCHERS and frame.f_locals["self"].auto_collation:
            raise MixfeedError(
                "A TorchLoader yields whole batches, which this DataLoader would batch again. "
                "Give the DataLoader batch_size=None, or iterate over the TorchLoader itself."
            )
