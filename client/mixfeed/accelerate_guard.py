"""Keeps a loader out of Accelerate's DataLoaders. It imports neither Accelerate nor torch."""

import inspect
import sys

from mixfeed.errors import MixfeedError

_MODULE = "accelerate.data_loader"


def check_not_read_by_accelerate() -> None:
    """Look at the callers, since any number of datasets may lie between us and Accelerate."""
    frame = inspect.currentframe() if _MODULE in sys.modules else None
    while frame:
        if frame.f_globals.get("__name__") == _MODULE:
            raise MixfeedError(
                "A TorchLoader cannot be read through accelerator.prepare(DataLoader(...)), "
                "skip_first_batches or Trainer's train_dataset: they shard it again, read ahead "
                "or skip, and so lose samples. Use AccelerateLoader or MixfeedTrainer from "
                "mixfeed.huggingface."
            )
        frame = frame.f_back
