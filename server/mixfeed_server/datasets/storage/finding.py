"""Turns the files, folders and globs that a user names into a sorted list of data files."""

import itertools
import os
import re
from collections.abc import Collection, Sequence
from contextlib import closing
from functools import partial

from mixfeed import checks
from mixfeed.errors import BadData, InvalidArgument
from mixfeed_server.datasets.storage import objects
from mixfeed_server.datasets.storage.globbing import expand, fixed_part
from mixfeed_server.datasets.storage.roots import DataRoots
from mixfeed_server.formats import manifests
from mixfeed_server.formats.source import Source

MAX_FILES = 200_000
_MAX_PATH_LENGTH = 4096


def find_files(roots: DataRoots, patterns: Sequence[str], working_directory: str) -> list[str]:
    """Return each file once, under the name by which it was found, in code point order."""
    if not patterns:
        raise InvalidArgument("paths is empty. Name at least one file, folder or glob.")
    found: set[str] = set()
    for pattern in patterns:
        is_usable = "\0" not in pattern + working_directory and pattern.count("**") <= 4
        if not (0 < len(pattern) <= _MAX_PATH_LENGTH and is_usable):
            raise InvalidArgument(f"{checks.show(pattern)} is not a usable path.")
        found.update(find_one(roots, pattern, working_directory))
        _check_count(found)
    return _once_each(roots, _as_manifests_say(roots, found))


def find_one(roots: DataRoots, pattern: str, working_directory: str) -> list[str]:
    try:
        results = [_expand(roots, *start) for start in _starts(roots, pattern, working_directory)]
    except OSError as error:
        raise BadData(f"{error.filename!r} cannot be read: {error.strerror}.") from None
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


def _starts(roots: DataRoots, pattern: str, working_directory: str) -> list[tuple[str, str]]:
    """Return the folders to look in, each with the pattern relative to it."""
    if objects.is_url(pattern):
        return [objects.split(pattern)]
    if os.path.isabs(pattern):
        return [("/", pattern)]
    bases = [base for base in (working_directory, *roots.folders) if os.path.isabs(base)]
    allowed = [base for base in bases if fixed_part(base, pattern)[0] in roots] or bases[:1]
    return [(base, pattern) for base in allowed]


def _expand(roots: DataRoots, base: str, pattern: str) -> list[str]:
    files = list(itertools.islice(expand(roots, base, pattern), MAX_FILES + 1))
    _check_count(files)
    return files


def _as_manifests_say(roots: DataRoots, paths: set[str]) -> set[str]:
    """Where a folder lists its own data files, its other files are not data."""

    def exists(folder: str, name: str) -> bool:
        return f"{folder}/{name}" in paths or roots.exists(f"{folder}/{name}")

    described, listed = set[str](), set[str]()
    for path in sorted(paths):
        folder, name = os.path.split(path)
        if name not in manifests.MANIFEST_NAMES:
            continue
        with closing(roots.open(path)) as file:
            source = Source(path, file.stamp.byte_count, file.read)
            members = manifests.members(source, partial(exists, folder))
        if members is not None:
            described.add(folder)
            listed.update(f"{folder}/{member}" for member in members)
    return {path for path in paths if os.path.dirname(path) not in described} | listed


def _once_each(roots: DataRoots, paths: set[str]) -> list[str]:
    # An index is read with its .bin file, so naming either names the pair.
    paths = {re.sub(r"\.idx\Z", ".bin", re.sub(r"\.IDX\Z", ".BIN", path)) for path in paths}
    names: dict[str, str] = {}
    for path in sorted(paths):
        names.setdefault(roots.resolve(checks.text("path", path)), path)
    if not names:
        raise InvalidArgument("The folder's manifest lists no data file.")
    return list(names.values())


def _check_count(files: Collection[str]) -> None:
    if len(files) > MAX_FILES:
        raise InvalidArgument(f"A dataset has at most {MAX_FILES:,} files. Split it into several.")
