"""One module per file format, and the choice between them: by content first and name second."""

import os

import numpy as np

from mixfeed import checks
from mixfeed_server.datasets.description import Options
from mixfeed_server.datasets.formats import llmc, megatron, npy, raw
from mixfeed_server.datasets.formats.tokens import DTYPES, TokenLayout
from mixfeed_server.datasets.source import Source

_TOKEN_FORMATS = {"npy": npy, "megatron": megatron, "llmc": llmc, "raw": raw}
_UNSUPPORTED = {
    b"\x1f\x8b\x08": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PAR1": "a Parquet file",
    b"PK\x03\x04": "a zip archive",
}


def check_options(options: Options) -> Options:
    if options.format:
        checks.choice("format", options.format, ["jsonl", *_TOKEN_FORMATS])
    if options.dtype:
        checks.choice("dtype", options.dtype, DTYPES)
    return options


def recognise(source: Source, options: Options) -> str:
    head = source.read(0, 256)
    for magic, what in _UNSUPPORTED.items():
        if head.startswith(magic) and options.format != "raw":
            raise source.error(f"is {what}, which mixfeed does not read.")
    if options.format:
        return options.format
    for name in ("npy", "megatron", "llmc"):
        if _TOKEN_FORMATS[name].recognise(source):
            return name
    extension = os.path.splitext(source.path)[1].lower()
    if extension in (".bin", ".npy"):
        return "raw"
    if (
        extension in (".jsonl", ".ndjson", ".json")
        or head.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in b"{"
    ):
        return "jsonl"
    raise source.error("is of no known format. Give format=, or name only the data with a glob.")


def token_layout(name: str, source: Source, options: Options) -> TokenLayout:
    layout: TokenLayout = _TOKEN_FORMATS[name].layout(source, options)
    stated = np.dtype(layout.dtype)
    if options.dtype and options.dtype != stated.name:
        raise source.error(f"says that it holds {stated.name}, not dtype={options.dtype!r}.")
    expected = layout.data_offset + layout.size * stated.itemsize
    if expected != source.stamp.byte_count:
        raise source.error(
            f"has {source.stamp.byte_count:,} bytes, but its {layout.size:,} {stated.name} tokens "
            f"end at byte {expected:,}. It is cut short, or has something else appended."
        )
    return layout
