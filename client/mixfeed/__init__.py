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
    Overloaded,
    PermissionDenied,
    ReadFailed,
    StateMismatch,
    StepSealed,
    Unauthenticated,
    Unavailable,
    UnreadableState,
)
from mixfeed.info import DatasetInfo, JobInfo
from mixfeed.loader import Loader
from mixfeed.reports import HistoryEntry, JobPlan, JobStatus, Occurrence, SampleTrace

__all__ = [
    "AlreadyExists",
    "BadData",
    "Batch",
    "Client",
    "DatasetChanged",
    "DatasetInUse",
    "DatasetInfo",
    "EndOfJob",
    "HistoryEntry",
    "InvalidArgument",
    "JobInfo",
    "JobPlan",
    "JobStatus",
    "Loader",
    "MixfeedError",
    "NotFound",
    "Occurrence",
    "Overloaded",
    "PermissionDenied",
    "ReadFailed",
    "SampleTrace",
    "StateMismatch",
    "StepSealed",
    "Unauthenticated",
    "Unavailable",
    "UnreadableState",
]
