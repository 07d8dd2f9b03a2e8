"""Stored values are versioned JSON, and are refused unless understood in full."""

from typing import Literal, TypeVar

import msgspec

from mixfeed import checks
from mixfeed.errors import UnreadableState


class Part(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A part of a stored value. An unknown field might change the order, so it is an error."""


class Value(Part, frozen=True, kw_only=True):
    version: Literal[1] = 1


_Stored = TypeVar("_Stored", bound=Value)


def encode(value: Value) -> bytes:
    return msgspec.json.encode(value)


def decode(raw: bytes, kind: type[_Stored], subject: str) -> _Stored:
    try:
        return msgspec.json.decode(raw, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UnreadableState(
            f"The stored state of {subject} cannot be read: {checks.show(str(error))}. If a later "
            "release of mixfeed wrote it, upgrade this server; otherwise restore it from a backup."
        ) from None
