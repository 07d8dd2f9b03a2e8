"""Turns errors into status codes and machine-readable reasons."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from mixfeed import errors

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
    errors.Unavailable.reason: grpc.StatusCode.UNAVAILABLE,
    errors.UnreadableState.reason: grpc.StatusCode.DATA_LOSS,
    errors.MixfeedError.reason: grpc.StatusCode.INTERNAL,
}

# The message travels percent-encoded, in metadata that clients cut off at 8 KiB.
_MOST_MESSAGE_BYTES = 2400


@asynccontextmanager
async def errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except errors.MixfeedError as error:
        await _abort(context, error)
    except ModuleNotFoundError as error:
        await _abort(context, errors.missing_extra(error))
    except Exception as error:
        _log.exception("A call failed")
        message = f"The server failed with {type(error).__name__}. Its log has the details."
        await _abort(context, errors.MixfeedError(message))


async def send(context: Context, response: object) -> None:
    try:
        await context.write(response)
    except (grpc.aio.BaseError, asyncio.InvalidStateError):
        raise asyncio.CancelledError from None  # the client has left


async def _abort(context: Context, error: errors.MixfeedError) -> None:
    text, half = str(error).encode(errors="replace"), _MOST_MESSAGE_BYTES // 2
    if len(text) > _MOST_MESSAGE_BYTES:
        text = text[:half] + b" ... " + text[-half:]  # the fix comes last
    metadata = ((errors.REASON_METADATA_KEY, error.reason),)
    await context.abort(CODES[error.reason], text.decode(errors="ignore"), metadata)
