"""A Trainer that reads a job, and resumes by seeking."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import DataCollatorWithPadding, Trainer, TrainerCallback, default_data_collator
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from mixfeed import checks
from mixfeed.batch import Batch
from mixfeed.client import Client
from mixfeed.errors import InvalidArgument, MixfeedError, StateMismatch
from mixfeed.huggingface.inputs import causal_inputs
from mixfeed.huggingface.shares import describe, micro_batches, open_share
from mixfeed.info import JobInfo
from mixfeed.loader import Loader

_log = logging.getLogger("mixfeed")

_STATE_FILE = "mixfeed_state.json"


class MixfeedTrainer(Trainer):
    """A `Trainer` whose optimiser step N trains on step N of a job.

    Args:
        client, job_id: What to read, instead of a `train_dataset`.
        separate_documents: Keeps attention and labels within each document of a token row.
    """

    def __init__(
        self,
        *args: Any,
        client: Client,
        job_id: str,
        separate_documents: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.train_dataset is not None:
            raise InvalidArgument("The job takes the place of train_dataset. Leave that out.")
        self._client, self._job_id = client, checks.name("job_id", job_id)
        self._separate_documents = checks.boolean("separate_documents", separate_documents)
        self._loader: Loader[Batch] | None = None
        self._state_before_fetch: dict[str, Any] = {}
        self._saved_step = 0
        self.add_callback(_Progress())

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            # If there is none, Trainer says so.
            checkpoint = get_last_checkpoint(self.args.output_dir) or True
        given = self.args.max_steps, self.args.ignore_data_skip
        with open_share(self._client, self._job_id, self.accelerator, self.get_tp_size()) as loader:
            job = self._client.get_job(self._job_id)
            self._check_fits(job)
            if checkpoint and checkpoint is not True:
                loader.load_state_dict(_read_state(Path(checkpoint)))
            self._loader, self._saved_step = loader, loader.step
            self.args.max_steps = _max_steps(self.args.max_steps, job)
            self.args.ignore_data_skip = True  # the loader has done that
            try:
                output = super().train(checkpoint, *args, **kwargs)
            finally:
                self._loader = None
                self.args.max_steps, self.args.ignore_data_skip = given
            if loader.step != self.state.global_step:
                loader.close()  # a step that was left halfway does not count
            return output

    def get_train_dataloader(self) -> Iterator[Any]:
        """It bypasses `accelerator.prepare`, which would shard it again and read ahead."""
        if self._loader is None:
            raise MixfeedError(
                "The job is read only during train(). To look at a step, use client.get_batch."
            )
        return self._inputs(self._loader)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step = self._saved_step = self.state.global_step
        if self._loader and self.args.should_save:
            # A checkpoint on SIGTERM can come before the batch in hand is trained.
            is_trained = self._loader.step == step
            state = self._loader.state_dict() if is_trained else self._state_before_fetch
            # First, so that no checkpoint is otherwise complete without it.
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _STATE_FILE).write_text(json.dumps(state))
        super()._save_checkpoint(model, trial)

    def _inputs(self, loader: Loader[Batch]) -> Iterator[Any]:
        size = self._train_batch_size
        while (batch := self._fetch(loader)) is not None:
            parts = self._cut(batch)
            if size != (size := len(parts[0])):
                _log.warning(
                    "%s. From here on, a micro-batch has %d; per_device_train_batch_size=%d is "
                    "only the limit.",
                    describe(batch),
                    size,
                    self.args.per_device_train_batch_size,
                )
            # On this thread, so that a collator draws on the random state that checkpoints hold.
            yield from map(self._collate, parts)
        self.control.should_training_stop = True
        self.control.should_save |= self.args.save_strategy == "steps" and self._has_unsaved_steps

    def _fetch(self, loader: Loader[Batch]) -> Batch | None:
        if loader.step != self.state.global_step:
            raise StateMismatch(
                f"The trainer is at step {self.state.global_step}, but the loader is at step "
                f"{loader.step}. A callback must not read the training data or end an epoch "
                f"within a step, and a checkpoint must keep its own {_STATE_FILE}."
            )
        self._state_before_fetch = loader.state_dict()
        # Trainer would take one more step when it resumes a finished run.
        return next(loader, None) if loader.step < self.state.max_steps else None

    def _cut(self, batch: Batch) -> list[Batch]:
        count, limit = self.args.gradient_accumulation_steps, self._train_batch_size
        if len(batch) % count == 0 and len(batch) <= count * limit:
            return micro_batches(batch, count)
        size = max(size for size in range(1, limit + 1) if len(batch) % size == 0)
        message = (
            f"{describe(batch)}. They do not fit into gradient_accumulation_steps={count} equal "
            f"micro-batches of at most {limit}. Set gradient_accumulation_steps="
            f"{len(batch) // size}."
        )
        if self.args.save_strategy != "no" and self._has_unsaved_steps:
            self._save_checkpoint(self.model, trial=None)
            message += f" Then resume from {PREFIX_CHECKPOINT_DIR}-{batch.step}, which is saved."
        raise InvalidArgument(message)

    def _collate(self, batch: Batch) -> Any:
        if not hasattr(batch, "tokens"):
            collator = self._get_collator_with_removed_columns(self.data_collator, "training")
            return collator(batch.records())
        if self._has_own_collator:
            columns = causal_inputs(batch, separate_documents=False, shift_labels=False)
            return self.data_collator(
                [
                    {key: rows[at].tolist() for key, rows in columns.items()}
                    for at in range(len(batch))
                ]
            )
        # These two compute the loss from `labels`, but Trainer would count `shift_labels`.
        has_own_loss = self.label_smoother or self.compute_loss_func
        shift_labels = self.model_accepts_loss_kwargs and not has_own_loss
        return causal_inputs(batch, self._separate_documents, shift_labels)

    def _check_fits(self, job: JobInfo) -> None:
        if self.args.auto_find_batch_size:
            raise InvalidArgument(
                "auto_find_batch_size=True would change the batch size, which the job decides. "
                "To save memory, raise gradient_accumulation_steps instead."
            )
        if job.seq_len and not self._has_own_collator:
            if not _is_causal(self.model):
                raise InvalidArgument(
                    f"{type(self.model).__name__} is no causal language model, so its labels "
                    "cannot be its inputs. Give a data_collator that makes them."
                )
        elif job.last_batch == "pad":
            raise InvalidArgument(
                f"Job {job.job_id!r} has last_batch='pad', and a data_collator would train on the "
                "padding, which repeats samples. Use a job with last_batch='drop'."
            )
        elif self._separate_documents:
            raise InvalidArgument(
                "separate_documents=True needs a token job, and no data_collator of your own."
            )

    @property
    def _has_own_collator(self) -> bool:
        """Trainer's two defaults only pad and stack."""
        collator = self.data_collator
        return (
            collator is not default_data_collator and type(collator) is not DataCollatorWithPadding
        )

    @property
    def _has_unsaved_steps(self) -> bool:
        return bool(self.state.global_step != self._saved_step)


class _Progress(TrainerCallback):
    """Without this, the logged epoch would start from 0 again on each resume."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.epoch = state.global_step / state.max_steps


def _max_steps(given: int, job: JobInfo) -> int:
    if given > 0:
        return given
    if not job.end_step:
        raise InvalidArgument(
            f"Job {job.job_id!r} has end_step={job.end_step}, which gives the learning rate's "
            "schedule no length. Set max_steps in the TrainingArguments."
        )
    return job.end_step


def _is_causal(model: Any) -> bool:
    """A model from outside transformers cannot be judged, and is trusted."""
    if not hasattr(model, "can_generate"):
        return True
    return model.can_generate() and not model.config.is_encoder_decoder


def _read_state(checkpoint: Path) -> Any:
    try:
        return json.loads((checkpoint / _STATE_FILE).read_text())
    except (FileNotFoundError, ValueError):
        raise StateMismatch(
            f"{checkpoint} has no readable {_STATE_FILE}, so its place in the job is unknown. "
            "Resume from another checkpoint, or load its weights and call train() without one."
        ) from None
