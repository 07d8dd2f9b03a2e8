"""Every error that mixfeed raises, in process or across the wire.

`reason` names the value of the protocol's `Reason` enum that stands for the class.
"""

from typing import ClassVar

REASON_METADATA_KEY = "mixfeed-reason"


class MixfeedError(Exception):
    """The base of all mixfeed errors."""

    reason: ClassVar[str] = "REASON_UNSPECIFIED"


class InvalidArgument(MixfeedError, ValueError):
    """An argument is wrong, or past a limit."""

    reason = "REASON_INVALID_ARGUMENT"


class NotFound(MixfeedError, LookupError):
    """There is no such job or dataset."""

    reason = "REASON_NOT_FOUND"


class AlreadyExists(MixfeedError):
    """The name is taken by a job or dataset with other contents."""

    reason = "REASON_ALREADY_EXISTS"


class DatasetInUse(MixfeedError):
    """A job uses the dataset."""

    reason = "REASON_DATASET_IN_USE"


class BadData(MixfeedError, ValueError):
    """A file is broken, ambiguous or of an unknown format."""

    reason = "REASON_BAD_DATA"


class DatasetChanged(MixfeedError):
    """A dataset's data is gone, unreadable or not what it was."""

    reason = "REASON_DATASET_CHANGED"


class ReadFailed(MixfeedError):
    """The server cannot get at a dataset's data: its cache is full, or an object store says no."""

    reason = "REASON_READ_FAILED"


class StateMismatch(MixfeedError, ValueError):
    """A saved state or a running loader belongs to another stream of samples."""

    reason = "REASON_STATE_MISMATCH"


class StepSealed(MixfeedError):
    """The step was handed out, so only a fork can change it."""

    reason = "REASON_STEP_SEALED"


class EndOfJob(MixfeedError):
    """A finite job or batcher has no more whole steps."""

    reason = "REASON_END_OF_JOB"


class PermissionDenied(MixfeedError):
    """The token does not allow the call, or a path is outside the server's data roots."""

    reason = "REASON_PERMISSION_DENIED"


class Unauthenticated(PermissionDenied):
    """The token is missing or unknown, or the server's certificate is not trusted."""

    reason = "REASON_UNAUTHENTICATED"


class Unavailable(MixfeedError):
    """The server or its store did not answer in time."""

    reason = "REASON_UNAVAILABLE"


class Overloaded(Unavailable):
    """The server has no room for the call now. Clients back off, and try again."""

    reason = "REASON_OVERLOADED"


class UnreadableState(MixfeedError):
    """A stored value is damaged, or was written by a later release."""

    reason = "REASON_UNREADABLE_STATE"


_BY_REASON = {
    error.reason: error
    for branch in MixfeedError.__subclasses__()
    for error in (branch, *branch.__subclasses__())
}


def error_for(reason: str) -> type[MixfeedError]:
    """Return the class of a reason. One from a later release gets the base class."""
    return _BY_REASON.get(reason, MixfeedError)


def missing_extra(error: ModuleNotFoundError) -> MixfeedError:
    return MixfeedError(
        f"That needs the package {error.name!r} on the server. Install mixfeed there with its "
        "[server] extra."
    )
