"""What the server says about datasets and jobs, as plain frozen values."""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from mixfeed_proto.v1 import mixfeed_pb2 as pb

_Info = TypeVar("_Info")


@dataclass(frozen=True)
class FileInfo:
    path: str
    format: str
    size: int
    byte_count: int
    digest: str
    skipped_rows: int
    first_skipped: str
    """The place and the cause of the first row that was skipped."""


@dataclass(frozen=True)
class DatasetInfo:
    name: str
    kind: str
    """Either "records" or "tokens"."""
    size: int
    """How many records or tokens."""
    dtype: str | None
    fingerprint: str
    formats: tuple[str, ...]
    file_count: int
    byte_count: int
    skipped_rows: int
    files: tuple[FileInfo, ...] = field(repr=False, compare=False)
    """In the order in which they are joined. Empty in `list_datasets`."""


@dataclass(frozen=True)
class JobDatasetInfo:
    name: str
    fingerprint: str
    weight: int
    samples: int
    shuffle: str


@dataclass(frozen=True)
class JobInfo:
    job_id: str
    weights: dict[str, int]
    global_batch_size: int
    """Like `weights`, that of the first unsealed step."""
    world_size: int
    seed: int
    schedule: str
    shuffle: str
    offset: int
    seq_len: int | None
    overlap: int
    on_exhausted: str | dict[str, str]
    max_epochs: int | dict[str, int] | None
    last_batch: str
    max_steps: int | None
    seal_ahead: int
    order_version: int
    cursor: int
    """The next step to be trained."""
    seal: int
    """The highest step handed out, or -1."""
    end_step: int | None
    """How many steps the job has, or None if it never ends."""
    datasets: tuple[JobDatasetInfo, ...] = field(repr=False)


def dataset_info(message: pb.Dataset) -> DatasetInfo:
    files = tuple(build(FileInfo, file) for file in message.files)
    return build(DatasetInfo, message, files=files, dtype=message.dtype or None)


def job_info(message: pb.Job) -> JobInfo:
    spec, first_weights = message.spec, message.spec.weights
    return build(
        JobInfo,
        message,
        spec,
        weights={
            d.name: d.weight
            for d in message.datasets
            if d.weight or first_weights.get(d.name) == "0"
        },
        on_exhausted=dict(sorted(spec.on_exhausted_by_dataset.items())) or spec.on_exhausted,
        max_epochs=dict(sorted(spec.max_epochs_by_dataset.items())) or spec.max_epochs or None,
        datasets=tuple(build(JobDatasetInfo, each) for each in message.datasets),
    )


def build(kind: type[_Info], *messages: Any, **values: Any) -> _Info:
    """Fill the fields that are not given from the messages' fields of the same names."""
    for name in (each.name for each in fields(kind) if each.name not in values):  # type: ignore[arg-type]
        source = next(message for message in messages if hasattr(message, name))
        value = getattr(source, name)
        if source.DESCRIPTOR.fields_by_name[name].has_presence and not source.HasField(name):
            value = None
        values[name] = value if isinstance(value, str | int | float | None) else tuple(value)
    return kind(**values)
