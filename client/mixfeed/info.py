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
    world_size: int
    seed: int
    schedule: str
    shuffle: str
    offset: int
    seq_len: int | None
    overlap: int
    on_exhausted: str
    seal_ahead: int
    order_version: int
    cursor: int
    """The next step to be trained."""
    seal: int
    """The highest step handed out, or -1."""
    datasets: tuple[JobDatasetInfo, ...] = field(repr=False)


def dataset_info(message: pb.Dataset) -> DatasetInfo:
    files = tuple(_build(FileInfo, file) for file in message.files)
    formats, dtype = tuple(message.formats), message.dtype or None
    return _build(DatasetInfo, message, files=files, formats=formats, dtype=dtype)


def job_info(message: pb.Job) -> JobInfo:
    return _build(
        JobInfo,
        message,
        message.spec,
        weights={each.name: each.weight for each in message.datasets},
        seq_len=message.spec.seq_len or None,
        datasets=tuple(_build(JobDatasetInfo, each) for each in message.datasets),
    )


def _build(kind: type[_Info], *messages: object, **values: Any) -> _Info:
    """Fill the fields that are not given from the messages' fields of the same names."""
    for each in fields(kind):  # type: ignore[arg-type]
        if each.name not in values:
            source = next(message for message in messages if hasattr(message, each.name))
            values[each.name] = getattr(source, each.name)
    return kind(**values)
