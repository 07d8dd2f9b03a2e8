"""Tokens in the form that Hugging Face's causal models take."""

from typing import Any

import numpy as np
import torch

from mixfeed.batch import Batch

_IGNORED_LABEL = -100


def causal_inputs(batch: Batch, separate_documents: bool, shift_labels: bool) -> dict[str, Any]:
    """These models shift `labels` themselves, so the labels of `Batch.arrays` would be too late.

    They take `shift_labels` as given, which lets the overlap be the last token's target.
    """
    input_ids = batch.arrays("int64")["input_ids"]
    seq_len = input_ids.shape[1]
    targets = batch.tokens.astype(np.int64)
    targets[~batch.mask] = _IGNORED_LABEL
    arrays: dict[str, Any] = {"input_ids": input_ids}
    if separate_documents:
        arrays["position_ids"] = batch.position_ids[:, :seq_len]
        targets[batch.position_ids == 0] = _IGNORED_LABEL  # not predictable from another document
    arrays["labels"] = targets[:, :seq_len]
    if shift_labels and targets.shape[1] > seq_len:
        arrays["shift_labels"] = targets[:, 1 : seq_len + 1]
    inputs: dict[str, Any] = {
        name: torch.from_numpy(array.copy()) for name, array in arrays.items()
    }
    if separate_documents:
        inputs["use_cache"] = False  # with a cache, attention silently crosses the boundaries
    return inputs
