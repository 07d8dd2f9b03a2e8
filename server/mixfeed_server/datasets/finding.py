"""Turns the files, folders and globs that a user names into a sorted list of data files."""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence

from mixfeed import checks
from mixfeed.errors import BadData, InvalidArgument
from mixfeed_server.datasets.roots import DataRoots

MAX_FILES = 200_000
_MAX_PATH_LENGTH = 4096

_WILDCARD = re.compile(r"[*?\[]")
# What tools leave beside data. Anything else in a folder must be readable: no silent gaps.
_STRAY = re.compile(
    r"\..*|_(SUCCESS|metadata|common_metadata|temporary|started_.*|committed_.*)|__MACOSX"
    r"|(README|LICEN[CS]E|NOTICE)(\.(md|txt|rst))?|Thumbs\.db|desktop\.ini|.*\.(crc|md5|sha256)",
    re.IGNORECASE | re.DOTALL,
)


def find_files(roots: DataRoots, patterns: Sequence[str], working_directory: str) -> list[str]:
    """Return each file once, under the name by which it was found, in code point order."""
    if not patterns:
        raise InvalidArgument("paths is empty. Name at least one file, folder or glob.")
    found: set[str] = set()
    for pattern in patterns:
        if not pattern or len(pattern) > _MAX_PATH_LENGTH or "\0" in pattern + working_directory:
            raise InvalidArgument(f"{checks.show(pattern)} is not a path.")
        try:
            found.update(_find(roots, pattern, working_directory))
        except OSError as error:
            raise BadData(f"{error.filename!r} cannot be read: {error.strerror}.") from None
        _check_count(found)
    return _once_each(roots, found)


def _find(roots: DataRoots, pattern: str, working_directory: str) -> list[str]:
    if os.path.isabs(pattern):
        results = [_expand(roots, "/", pattern)]
    else:
        bases = [base for base in (working_directory, *roots.folders) if os.path.isabs(base)]
        allowed = [base for base in bases if _fixed_part(base, pattern)[0] in roots] or bases[:1]
        results = [_expand(roots, base, pattern) for base in allowed]
    distinct = {frozenset(map(roots.resolve, files)): files for files in results if files}
    if not distinct:
        raise InvalidArgument(
            f"{pattern!r} matches no data file on the server, whose data roots are {roots}."
        )
    first, *others = distinct.values()
    if others:
        raise InvalidArgument(
            f"{pattern!r} could mean {first[0]!r} or {others[0][0]!r}. Give an absolute path."
        )
    return first


def _fixed_part(base: str, pattern: str) -> tuple[str, list[str]]:
    """Split off the parts from the first wildcard on. A name that exists is no wildcard."""
    parts = [part for part in pattern.split("/") if part not in ("", ".")]
    while parts and (not _WILDCARD.search(parts[0]) or os.path.lexists(f"{base}/{parts[0]}")):
        part = parts.pop(0)
        base = os.path.realpath(f"{base}/..") if part == ".." else os.path.join(base, part)
    return base, parts


def _expand(roots: DataRoots, base: str, pattern: str) -> list[str]:
    start, parts = _fixed_part(base, pattern)
    roots.resolve(start)
    if not parts and not os.path.lexists(start) and os.path.lexists(start + ".idx"):
        return [start + ".idx"]  # Megatron names a dataset by the prefix of its two files
    files = []
    for path in _glob(roots, start, parts):
        files.append(path)
        _check_count(files)
    return files


def _glob(roots: DataRoots, path: str, parts: list[str]) -> Iterator[str]:
    if not parts:
        if os.path.isdir(path):
            yield from (file for file in _walk(roots, path) if not os.path.isdir(file))
        elif os.path.lexists(path):
            yield path
    elif parts[0] == "**" and os.path.isdir(path):
        for folder in filter(os.path.isdir, [path, *_walk(roots, path)]):
            yield from _glob(roots, folder, parts[1:])
    elif os.path.isdir(path):
        for name in os.listdir(roots.resolve(path)):
            is_match = fnmatch.fnmatchcase(name, parts[0]) and not _STRAY.fullmatch(name)
            if is_match or name == parts[0]:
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


def _once_each(roots: DataRoots, paths: set[str]) -> list[str]:
    # An index is read with its .bin file, so naming either names the pair.
    paths = {re.sub(r"\.idx\Z", ".bin", re.sub(r"\.IDX\Z", ".BIN", path)) for path in paths}
    names: dict[str, str] = {}
    for path in sorted(paths):
        names.setdefault(roots.resolve(checks.text("path", path)), path)
    return list(names.values())


def _check_count(files: Sequence[str] | set[str]) -> None:
    if len(files) > MAX_FILES:
        raise InvalidArgument(f"A dataset has at most {MAX_FILES:,} files. Split it into several.")
