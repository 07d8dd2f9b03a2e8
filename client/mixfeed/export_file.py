"""Exported jobs on the caller's disk."""

import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from mixfeed import checks
from mixfeed.errors import InvalidArgument

MAX_BYTES = 2**30
PIECE_BYTES = 2**20


def read_file(path: object) -> bytes:
    path = checks.path("path", path)
    try:
        with open(path, "rb") as file:
            check_size(os.fstat(file.fileno()).st_size)
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidArgument(f"{path!r} cannot be read: {error.strerror}.") from None
    check_size(len(data))
    return data


def write_file(path: str, data: bytes) -> None:
    """A failure leaves the file as it was, since it may be the last backup."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{uuid.uuid4().hex}.draft"
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe, say
            Path(path).write_bytes(data)
            return
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise InvalidArgument(f"{path!r} cannot be written: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def check_size(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise InvalidArgument(
            f"The file is over {MAX_BYTES >> 30} GiB, the most for an exported job."
        )


def pieces(data: bytes) -> list[bytes]:
    return [data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES)]


def checked_relocation(relocate: object) -> dict[str, str]:
    if not isinstance(relocate, Mapping | None):
        raise InvalidArgument(
            f"relocate={checks.show(relocate)} is not a mapping of old folders to new ones."
        )
    pairs = (relocate or {}).items()
    return {checks.path("relocate", old): checks.path("relocate", new) for old, new in pairs}
