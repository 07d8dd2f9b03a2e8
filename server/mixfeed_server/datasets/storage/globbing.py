"""Expands one file, folder or glob into paths."""

import fnmatch
import os
import re
from collections.abc import Iterator

from mixfeed_server.datasets.storage import objects
from mixfeed_server.datasets.storage.roots import DataRoots

_WILDCARD = re.compile(r"[*?\[]")
# What tools leave beside data. Anything else in a folder must be readable: no silent gaps.
_STRAY = re.compile(r"\..*|_temporary|__MACOSX", re.DOTALL)
_STRAY_FILE = re.compile(
    r"_(SUCCESS|metadata|common_metadata|started_.*|committed_.*)|.*_\$folder\$|Thumbs\.db"
    r"|(README|LICEN[CS]E|NOTICE)(\.(md|txt|rst))?|desktop\.ini|.*\.(crc|md5|sha256)",
    re.IGNORECASE | re.DOTALL,
)


def fixed_part(base: str, pattern: str) -> tuple[str, list[str]]:
    """Split off the parts from the first wildcard on. A name on a disk is no wildcard."""
    parts = [part for part in pattern.split("/") if part not in ("", ".")]
    is_local = not objects.is_url(base)
    while parts:
        if _WILDCARD.search(parts[0]) and not (is_local and os.path.lexists(f"{base}/{parts[0]}")):
            break
        part = parts.pop(0)
        is_up = part == ".." and is_local
        base = os.path.realpath(f"{base}/..") if is_up else os.path.join(base, part)
    return base, parts


def expand(roots: DataRoots, base: str, pattern: str) -> Iterator[str]:
    start, parts = fixed_part(base, pattern)
    roots.resolve(start)
    is_empty = True
    for path in _objects(start, parts) if objects.is_url(start) else _glob(roots, start, parts):
        is_empty, name = False, os.path.basename(path)
        if path == start or parts[-1:] == [name] or not _STRAY_FILE.fullmatch(name):
            yield path
    if is_empty and not parts and f"{start}.idx" in roots and roots.exists(f"{start}.idx"):
        yield f"{start}.idx"  # Megatron names a dataset by the prefix of its two files


def _is_match(name: str, part: str) -> bool:
    return name == part or (fnmatch.fnmatchcase(name, part) and not _STRAY.fullmatch(name))


def _objects(start: str, parts: list[str]) -> Iterator[str]:
    # Some tools mark a folder with an empty object of its name, so folders are tried first.
    urls = objects.urls_below(start) - {start}
    if not urls and not parts and objects.exists(start):
        yield start
    folders = {url.rpartition("/")[0] for url in urls}
    for url in urls - folders:
        if _key_matches(url[len(start) + 1 :].split("/"), parts):
            yield url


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
