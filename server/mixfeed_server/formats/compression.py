"""Decompresses gzip and zstd: every member or frame, and never silently less than the whole."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")

_ZSTD_WINDOW_BYTES = 2**31  # some public corpora need the largest there is
# zstd has no limit on a call's output. A few bytes of it can stand for 128 KiB.
_INPUT_BYTES = {"gzip": 2**16, "zstd": 2**12}


def recognise(head: bytes) -> str | None:
    if head.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    is_skippable_frame = head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5
    return "zstd" if head.startswith(b"\x28\xb5\x2f\xfd") or is_skippable_frame else None


def decompress(
    kind: str, stored: Iterator[bytes], error: Callable[[str], Exception]
) -> Iterator[bytes]:
    start_member, library_error = _library(kind)
    member, offset, step = None, 0, _INPUT_BYTES[kind]
    for chunk in stored:
        for at in range(0, len(chunk), step):
            data = chunk[at : at + step]
            while data:
                if member is None and kind == "gzip" and not (data := data.lstrip(b"\0")):
                    break  # tapes and some tools pad a file with zeros
                member = member or start_member()
                try:
                    contents = member.decompress(data)
                except library_error as cause:
                    raise error(f"is damaged {kind} after byte {offset + at:,}: {cause}.") from None
                yield contents
                data, member = (member.unused_data, None) if member.eof else (b"", member)
        offset += len(chunk)
    if member:
        raise error(f"is cut short: its {kind} data breaks off at byte {offset:,}.")


def _library(kind: str) -> tuple[Callable[[], Any], type[Exception]]:
    if kind == "gzip":
        return lambda: zlib.decompressobj(16 + zlib.MAX_WBITS), zlib.error
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW_BYTES)
    return decompressor.decompressobj, zstandard.ZstdError
