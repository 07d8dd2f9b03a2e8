"""llm.c's .bin files: 256 int32 of header (magic, version, token count), then the tokens."""

import struct

from mixfeed_server.datasets.description import Options
from mixfeed_server.datasets.formats.tokens import TokenLayout
from mixfeed_server.datasets.source import Source

_HEADER = struct.Struct("<iii1012x")
_DTYPE_BY_MAGIC = {20240520: "<u2", 20240801: "<u4"}


def recognise(source: Source) -> bool:
    return int.from_bytes(source.read(0, 4), "little") in _DTYPE_BY_MAGIC


def layout(source: Source, options: Options) -> TokenLayout:
    header = source.read(0, _HEADER.size)
    if len(header) < _HEADER.size or not recognise(source):
        raise source.error("has no complete llm.c header.")
    magic, _, count = _HEADER.unpack(header)
    return TokenLayout(_DTYPE_BY_MAGIC[magic], _HEADER.size, count)
