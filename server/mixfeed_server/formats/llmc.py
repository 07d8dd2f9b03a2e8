"""llm.c's .bin files: 256 int32 of header (magic, version, token count), then the tokens."""

import struct

from mixfeed_server.formats.interface import Options
from mixfeed_server.formats.source import Source
from mixfeed_server.formats.tokens import TokenLayout

_HEADER = struct.Struct("<iii1012x")
_DTYPE_BY_MAGIC = {20240520: "<u2", 20240801: "<u4"}


def recognise(source: Source) -> bool:
    return int.from_bytes(source.head[:4], "little") in _DTYPE_BY_MAGIC


def layout(source: Source, options: Options) -> TokenLayout:
    header = source.read(0, _HEADER.size)
    if len(header) < _HEADER.size or not recognise(source):
        raise source.error("has no complete llm.c header.")
    magic, _, count = _HEADER.unpack(header)
    return TokenLayout(_DTYPE_BY_MAGIC[magic], _HEADER.size, count)
