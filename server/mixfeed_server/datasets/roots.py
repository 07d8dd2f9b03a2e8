"""The folders that the server may read, and the one way in which it opens a file."""

import os
import stat
from collections.abc import Iterable
from io import FileIO
from pathlib import Path

from mixfeed import checks
from mixfeed.errors import InvalidArgument, PermissionDenied


class DataRoots:
    def __init__(self, folders: Iterable[str | Path]) -> None:
        self.folders = [os.path.realpath(folder) for folder in folders]
        for folder in self.folders:
            if not os.path.isdir(folder):
                raise InvalidArgument(f"The data root {folder!r} is not a folder.")

    def __str__(self) -> str:
        return checks.listed(map(repr, self.folders))

    def __contains__(self, path: str) -> bool:
        return self._holds(os.path.realpath(path))

    def resolve(self, path: str) -> str:
        """Return the path with its links followed, if that is under a root."""
        if not self._holds(real := os.path.realpath(path)):
            how = "is" if real == os.path.abspath(path) else "leads, through a link,"
            raise PermissionDenied(
                f"{path!r} {how} outside the server's data roots ({self}). "
                "Start the server with a --data-root that holds it."
            )
        return real

    def open(self, path: str) -> FileIO:
        # Without O_NONBLOCK, opening a named pipe would wait for ever.
        descriptor = os.open(self.resolve(path), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(0, "Not a regular file")
        return FileIO(descriptor)

    def _holds(self, real: str) -> bool:
        return any(real == root or real.startswith(root.rstrip("/") + "/") for root in self.folders)
