"""Expands one file, folder or glob into paths."""

import fnmatch
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from mixfeed.errors import ReadFailed
from mixfeed_server.datasets.storage import objects
from mixfeed_server.datasets.storage.roots import DataRoots

_WILDCARD = re.compile(r"[*?\[]")
# What tools leave beside data. Anything else in a folder must be readable: no silent gaps.
_STRAY = re.compile(r"\..*|_temporary|__MACOSX", re.DOTALL)
_STRAY_FILE = re.compile(
    r"_(SUCCESS|metadata|common_metadata|started_.*|committed_.*)|.*_\$folder\$|Thumbs\.db"
    r"|(README|LICEN[CS]E|NOTICE)(\.(md|txt|rst))?|desktop\.ini|.*\.(crc|md5|sha256)"
    r"|dataset_infos?\.json|dataset-metadata\.json",
    re.IGNORECASE | re.DOTALL,
)


def fixed_part(roots: DataRoots, base: str, pattern: str) -> tuple[str, list[str]]:
    """Split off the parts from the first wildcard on. A name that exists is no wildcard."""
    parts = [part for part in pattern.split("/") if part not in ("", ".")]
    is_local = not objects.is_url(base)
    while parts:
        if _WILDCARD.search(parts[0]) and not _is_name(roots, base, parts[0]):
            break
        part = parts.pop(0)
        is_up = part == ".." and is_local
        base = os.path.realpath(f"{base}/..") if is_up else os.path.join(base, part)
    return base, parts


def expand(roots: DataRoots, base: str, pattern: str) -> Iterator[str]:
    start, parts = fixed_part(roots, base, pattern)
    roots.resolve(start)
    is_folder = pattern.endswith("/")
    paths = (
        _objects(start, parts, is_folder) if objects.is_url(start) else _glob(roots, start, parts)
    )
    is_empty = True
    for path in paths:
        is_empty, name = False, os.path.basename(path)
        if path == start or parts[-1:] == [name] or not _STRAY_FILE.fullmatch(name):
            yield path
    pair = (f"{start}.bin", f"{start}.idx")
    if is_empty and not parts and all(path in roots and roots.exists(path) for path in pair):
        yield pair[0]  # Megatron names a dataset by the prefix of its two files


def _is_name(roots: DataRoots, folder: str, part: str) -> bool:
    path = f"{folder}/{part}"
    if not objects.is_url(folder):
        return os.path.lexists(path)
    if any(f"{root}/".startswith(f"{path}/") for root in roots.folders):
        return True
    # Asking costs requests, and of the wildcards only brackets are usual in names.
    return "[" in part and path in roots and (objects.is_folder(path) or objects.exists(path))


def _is_match(name: str, part: str) -> bool:
    return name == part or (fnmatch.fnmatchcase(name, part) and not _STRAY.fullmatch(name))


def _objects(start: str, parts: list[str], is_folder: bool) -> Iterator[str]:
    sizes = objects.sizes_below(start)
    if not parts and not is_folder and _is_object(start, has_folder=bool(sizes)):
        yield start
    folders = {url.rpartition("/")[0] for url in sizes}
    for url, size in sizes.items():
        if url == start or not _key_matches(url[len(start) + 1 :].split("/"), parts):
            continue
        # A listing drops the final slash of a folder's marker, so a marker looks like an object.
        if url in folders:
            is_data = size > 0 and objects.exists(url)
        else:
            is_data = size > 0 or objects.exists(url)
        if is_data:
            yield url


def _is_object(url: str, has_folder: bool) -> bool:
    if not has_folder:
        return objects.exists(url)
    with suppress(ReadFailed):  # the right to read a folder need not cover its bare name
        return bool(objects.size_of(url))  # an empty one is some tools' marker
    return False


def _key_matches(names: list[str], parts: list[str]) -> bool:
    if not parts:
        return not any(map(_STRAY.fullmatch, names))
    if parts[0] == "**" and _key_matches(names, parts[1:]):
        return True
    rest = parts if parts[0] == "**" else parts[1:]
    return bool(names) and _is_match(names[0], parts[0]) and _key_matches(names[1:], rest)


def _glob(roots: DataRoots, path: str, parts: list[str]) -> Iterator[str]:
    if not parts:
        if os.path.isdir(path):
            yield from (file for file in _walk(roots, path) if not os.path.isdir(file))
        elif os.path.lexists(path):
            yield path
    elif os.path.islink(path) and not os.path.exists(path):
        os.stat(path)  # raises: it may stand for a folder that is not mounted
    elif parts[0] == "**" and os.path.isdir(path):
        for below in [path, *_walk(roots, path)]:
            if not os.path.isfile(below):
                yield from _glob(roots, below, parts[1:])
    elif os.path.isdir(path):
        for name in os.listdir(roots.resolve(path)):
            if _is_match(name, parts[0]):
                yield from _glob(roots, os.path.join(path, name), parts[1:])


def _walk(roots: DataRoots, folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield all that is below a folder, following links but not in circles."""
    if (real := roots.resolve(folder)) in above:
        return
    for name in os.listdir(real):
        path = os.path.join(folder, name)
        if _STRAY.fullmatch(name) or os.path.realpath(path) in above | {real}:
            continue
        yield path
        if os.path.isdir(path):
            yield from _walk(roots, path, above | {real})
