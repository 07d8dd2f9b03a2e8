"""Batches as tensors."""

from collections.abc import Mapping
from typing import Any

import torch

from mixfeed.batch import Batch


def to_tensors(batch: Batch) -> dict[str, torch.Tensor]:
    """Return `Batch.arrays()` as int64 tensors: input_ids, labels and position_ids."""
    return {name: torch.from_numpy(array) for name, array in batch.arrays("int64").items()}


class Pinner:
    """Pins on the trainer's GPU. A new thread starts on GPU 0, and would open a context there."""

    _device: int

    def follow_this_thread(self) -> None:
        self._device = torch.accelerator.current_device_index()

    def __call__(self, value: Any) -> Any:
        torch.accelerator.set_device_index(self._device)
        return pinned(value)


def pinned(value: Any) -> Any:
    """Return the value with its tensors in page-locked memory, from which a GPU copies faster."""
    if isinstance(value, torch.Tensor) and not value.is_cpu:  # collate has moved it already
        return value
    if hasattr(value, "pin_memory"):
        return value.pin_memory()
    if isinstance(value, Mapping):
        items = {key: pinned(item) for key, item in value.items()}
        return value if all(items[key] is value[key] for key in items) else _rebuilt(value, items)
    if isinstance(value, list | tuple):
        elements = list(map(pinned, value))
        return getattr(value, "_make", type(value))(elements)  # a named tuple has _make
    return value


def _rebuilt(mapping: Any, items: dict[Any, Any]) -> Any:
    """Keep the class, such as a tokenizer's BatchEncoding, where it can be written to."""
    if not hasattr(mapping, "update"):
        return items
    mapping.update(items)
    return mapping
