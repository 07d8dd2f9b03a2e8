"""Turns errors into status codes and machine-readable reasons."""

import logging
from typing import Any, NoReturn

import grpc

from mixfeed import errors
from mixfeed_server.datasets.catalog import UnknownName

_log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

CODES = {
    errors.InvalidArgument.reason: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound.reason: grpc.StatusCode.NOT_FOUND,
    errors.AlreadyExists.reason: grpc.StatusCode.ALREADY_EXISTS,
    errors.DatasetInUse.reason: grpc.StatusCode.FAILED_PRECONDITION,
    errors.BadData.reason: grpc.StatusCode.INVALID_ARGUMENT,
    errors.DatasetChanged.reason: grpc.StatusCode.FAILED_PRECONDITION,
    errors.ReadFailed.reason: grpc.StatusCode.FAILED_PRECONDITION,
    errors.StateMismatch.reason: grpc.StatusCode.FAILED_PRECONDITION,
    errors.StepSealed.reason: grpc.StatusCode.FAILED_PRECONDITION,
    errors.EndOfJob.reason: grpc.StatusCode.OUT_OF_RANGE,
    errors.PermissionDenied.reason: grpc.StatusCode.PERMISSION_DENIED,
    errors.Unauthenticated.reason: grpc.StatusCode.UNAUTHENTICATED,
    errors.Overloaded.reason: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable.reason: grpc.StatusCode.UNAVAILABLE,
    errors.UnreadableState.reason: grpc.StatusCode.DATA_LOSS,
    errors.MixfeedError.reason: grpc.StatusCode.INTERNAL,
}

# The message travels percent-encoded, in metadata that clients cut off at 8 KiB.
_MOST_MESSAGE_BYTES = 2400


def as_mixfeed_error(error: Exception, may_name_others: bool) -> errors.MixfeedError:
    if isinstance(error, UnknownName) and not may_name_others:
        return errors.NotFound(error.without_hint)
    if isinstance(error, errors.MixfeedError):
        return error
    if isinstance(error, ModuleNotFoundError):
        return errors.missing_extra(error)
    _log.error("A call failed", exc_info=error)
    return errors.MixfeedError(
        f"The server failed with {type(error).__name__}. Its log has the details."
    )


async def abort(context: Context, error: errors.MixfeedError) -> NoReturn:
    text, half = str(error).encode(errors="replace"), _MOST_MESSAGE_BYTES // 2
    if len(text) > _MOST_MESSAGE_BYTES:
        text = text[:half] + b" ... " + text[-half:]  # the fix comes last
    metadata = ((errors.REASON_METADATA_KEY, error.reason),)
    await context.abort(CODES[error.reason], text.decode(errors="ignore"), metadata)
