"""Local files that can be rebuilt from the data. Losing any of them changes no sample."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from mixfeed.errors import DatasetChanged

_DRAFT_SUFFIX = ".draft"


class Cache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        for draft in folder.glob(f"*{_DRAFT_SUFFIX}"):
            # A live writer holds the lock. Any other draft was left by a crash.
            with contextlib.suppress(OSError), draft.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()

    def path(self, key: str) -> Path:
        return self._folder / key

    @contextlib.contextmanager
    def draft(self) -> Iterator["Draft"]:
        """Yield a file that vanishes unless it is published."""
        with _writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(_DRAFT_SUFFIX, dir=self._folder)
        try:
            with open(descriptor, "wb", buffering=0) as file:
                with contextlib.suppress(OSError):  # not every file system has locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                yield Draft(file, Path(name))
        finally:
            Path(name).unlink(missing_ok=True)


class Draft:
    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path = file, path

    def write(self, data: bytes) -> None:
        with _writing(self._path.parent):
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]

    def publish(self, key: str) -> None:
        with _writing(self._path.parent):
            os.replace(self._path, self._path.with_name(key))


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DatasetChanged(
            f"The server cannot write to its cache in {str(folder)!r}: {error.strerror}."
        ) from None
