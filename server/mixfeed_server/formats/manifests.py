"""Files that list a folder's data files: Hugging Face's saved datasets and Mosaic's indexes.

Such a folder also holds files that are not rows, and may hold the same rows twice.
"""

import posixpath
import re
from collections.abc import Callable
from typing import TypeVar

import msgspec

from mixfeed_server.formats.source import Source

MANIFEST_NAMES = ("state.json", "index.json", "dataset_dict.json")

_Shape = TypeVar("_Shape")
_Exists = Callable[[str], bool]

_HEAD_BYTES = 2**12
_LARGEST_UNSURE, _LARGEST = 2**22, 2**29  # an index of 100,000 shards has about 50 MB
_READABLE_COMPRESSIONS = ("gz", "zstd")
# How the libraries start these files. One that starts so and does not parse is a damaged
# manifest: taking it for data would let its folder be read without it.
_USUAL_STARTS = {
    "state.json": re.compile(rb'\s*\{\s*"_data_files"\s*:'),
    "index.json": re.compile(
        rb'\s*\{\s*("version"\s*:\s*\d+\s*,\s*)?"shards"\s*:\s*\[\s*\{\s*'
        rb'"(column_encodings|columns|raw_data)"'
    ),
}


class _SavedFile(msgspec.Struct):
    filename: str


class _State(msgspec.Struct):
    files: list[_SavedFile] = msgspec.field(name="_data_files")
    indices: list[object] | None = msgspec.field(name="_indices_data_files", default=None)


class _ShardFile(msgspec.Struct):
    basename: str


class _Shard(msgspec.Struct):
    format: str
    raw_data: _ShardFile
    zip_data: _ShardFile | None = None
    compression: str | None = None


class _Index(msgspec.Struct):
    version: int
    shards: list[_Shard]


class _Splits(msgspec.Struct, forbid_unknown_fields=True):
    splits: list[str]


def members(source: Source, exists: Callable[[str], bool]) -> list[str] | None:
    """Return the data files that a manifest lists, in order, or None if the file is no manifest.

    The paths, also those that `exists` is asked about, are relative to the manifest's folder.
    """
    name = posixpath.basename(source.path)
    if name == "state.json" and (state := _parse(source, _State)):
        return _without_repeats(source, _saved_files(source, state, exists))
    if name == "index.json" and (index := _parse(source, _Index)):
        return _without_repeats(source, _shard_files(source, index, exists))
    if name == "dataset_dict.json" and (saved := _parse(source, _Splits)):
        splits = ", ".join(map(repr, saved.splits))
        raise source.error(f"stands for a dataset with splits ({splits}). Name one split's folder.")
    return None


def _parse(source: Source, shape: type[_Shape]) -> _Shape | None:
    usual_start = _USUAL_STARTS.get(posixpath.basename(source.path))
    is_sure = usual_start and usual_start.match(source.read(0, _HEAD_BYTES))
    if source.size > (_LARGEST if is_sure else _LARGEST_UNSURE):
        if is_sure:
            raise source.error(f"is too large a list of files: over {_LARGEST >> 20} MiB.")
        return None
    text = source.read(0, source.size)
    try:
        return msgspec.json.decode(text, type=shape)
    except (msgspec.DecodeError, ValueError, RecursionError) as cause:
        if is_sure:
            raise source.error(f"is a damaged list of data files: {cause}.") from None
        return None


def _saved_files(source: Source, state: _State, exists: _Exists) -> list[str]:
    if state.indices:
        raise source.error(
            "selects its rows through an indices file. Load the dataset, call flatten_indices() "
            "and save it again."
        )
    return [_existing(source, file.filename, exists) for file in state.files]


def _shard_files(source: Source, index: _Index, exists: _Exists) -> list[str]:
    if index.version != 2:
        raise source.error(f"is an index of version {index.version}. Only version 2 can be read.")
    return [_shard_file(source, shard, exists) for shard in index.shards]


def _shard_file(source: Source, shard: _Shard, exists: _Exists) -> str:
    raw = _inside_folder(source, shard.raw_data.basename)
    if shard.format != "mds":
        raise source.error(
            f"lists {raw!r} in Mosaic's {shard.format!r} format. Only MDS shards can be read."
        )
    if shard.zip_data is None:
        return _existing(source, raw, exists)
    if exists(raw):
        return raw
    if (shard.compression or "").partition(":")[0] not in _READABLE_COMPRESSIONS:
        raise source.error(
            f"lists {shard.zip_data.basename!r}, compressed with {shard.compression!r}. Only gzip "
            f"and zstd can be read: decompress it to {raw!r}."
        )
    return _existing(source, shard.zip_data.basename, exists)


def _existing(source: Source, listed: str, exists: _Exists) -> str:
    path = _inside_folder(source, listed)
    if not exists(path):
        raise source.error(f"lists {listed!r}, which does not exist.")
    return path


def _inside_folder(source: Source, listed: str) -> str:
    path = posixpath.normpath(listed)
    is_absolute = listed.startswith("/") or "://" in listed
    if is_absolute or ".." in listed.split("/") or path == "." or "\0" in path:
        raise source.error(f"lists {listed!r}, which is not a path inside its folder.")
    return path


def _without_repeats(source: Source, paths: list[str]) -> list[str]:
    seen = set()
    for path in paths:
        if path in seen:
            raise source.error(f"lists {path!r} twice, which would repeat its rows.")
        seen.add(path)
    return paths
