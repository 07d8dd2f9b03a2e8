"""The trainer's side of mixfeed. Only the names in `__all__` are public."""

from mixfeed.batch import Batch
from mixfeed.client import Client
from mixfeed.errors import (
    AlreadyExists,
    BadData,
    DatasetChanged,
    DatasetInUse,
    EndOfJob,
    InvalidArgument,
    MixfeedError,
    NotFound,
    PermissionDenied,
    ReadFailed,
    StateMismatch,
    Unavailable,
    UnreadableState,
)
from mixfeed.info import DatasetInfo, JobInfo
from mixfeed.loader import Loader

__all__ = [
    "AlreadyExists",
    "BadData",
    "Batch",
    "Client",
    "DatasetChanged",
    "DatasetInUse",
    "DatasetInfo",
    "EndOfJob",
    "InvalidArgument",
    "JobInfo",
    "Loader",
    "MixfeedError",
    "NotFound",
    "PermissionDenied",
    "ReadFailed",
    "StateMismatch",
    "Unavailable",
    "UnreadableState",
]
