"""Chooses a file's format: by content first and name second."""

from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import entry_points

from mixfeed.errors import InvalidArgument
from mixfeed_server.formats import (
    arrow,
    delimited,
    json_array,
    jsonl,
    llmc,
    mds,
    npy,
    parquet,
    raw,
    stand_ins,
    text,
    text_file,
    webdataset,
)
from mixfeed_server.formats.interface import Format, Options
from mixfeed_server.formats.source import Source
from mixfeed_server.formats.tokens import TokenLayout

ENTRY_POINT_GROUP = "mixfeed.formats"

LAYOUTS: Mapping[str, Callable[[Source, Options], TokenLayout]] = {
    "npy": npy.layout,
    "llmc": llmc.layout,
    "raw": raw.layout,
}
TOKEN_FORMATS = ("megatron", *LAYOUTS)
LINE_FORMATS = ("jsonl", "csv", "tsv", "text")  # whose rows are known by their lines

_BINARY: Mapping[str, Format] = {
    "parquet": parquet,
    "arrow": arrow,
    "mds": mds,
    "webdataset": webdataset,
}
_TEXT: Mapping[str, Format] = {
    "jsonl": jsonl,
    "json": json_array,
    "csv": delimited,
    "tsv": delimited,
    "text": text,
    "text-file": text_file,
}


@cache
def record_formats() -> Mapping[str, Format]:
    """Plug-ins come first, so that one can claim a special kind of, say, JSONL."""
    plugins = {}
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        if entry.name in (*TOKEN_FORMATS, *_BINARY, *_TEXT):
            raise InvalidArgument(f"The plug-in {entry.value} takes a built-in format's name.")
        try:
            plugins[entry.name] = entry.load()
        except Exception as error:
            raise InvalidArgument(f"The plug-in {entry.value} fails to load: {error!r}") from None
    return {**plugins, **_BINARY, **_TEXT}


def recognise(source: Source, has_megatron_index: Callable[[], bool]) -> str:
    stand_ins.refuse_lfs_pointer(source)
    if npy.recognise(source):
        return "npy"
    if source.suffix == ".bin" and has_megatron_index():
        return "megatron"
    if llmc.recognise(source):
        return "llmc"
    formats = record_formats()
    by_name = next((name for name, each in formats.items() if source.suffix in each.SUFFIXES), None)
    is_token_name = source.suffix in (".bin", ".npy")
    for name, each in formats.items():
        # Tokens and prose can start with a bracket too.
        is_unlikely = name == "json" and (is_token_name or by_name in ("csv", "text"))
        if not is_unlikely and each.recognise(source):
            return name
    if by_name in (None, *_BINARY, *_TEXT):  # a plug-in's format may be a kind of zip
        stand_ins.refuse_zip(source)
    if by_name or is_token_name:
        return "tsv" if by_name == "csv" and source.suffix != ".csv" else by_name or "raw"
    if not source.head.strip():
        return "jsonl"  # an empty shard has no contents to go by
    raise source.error("is of no known format. Give format=, or name only the data with a glob.")
