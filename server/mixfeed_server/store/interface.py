"""The whole contract between the server and a database."""

from collections.abc import Mapping, Sequence
from typing import Protocol

Values = Mapping[str, bytes | None]
"""Keys and their values. None stands for a key that is absent."""


class Store(Protocol):
    """Keys live in spaces. Every operation is atomic within one space and safe to repeat.

    Any method raises Unavailable if the database does not answer. A write that raised may or may
    not have happened.
    """

    def read(self, space: str, keys: Sequence[str]) -> list[bytes | None]:
        """Return the keys' values, all from one moment."""

    def keys(self, space: str, prefix: str) -> list[str]:
        """Return the keys that start with `prefix`, sorted."""

    def swap(self, space: str, expected: Values, changes: Values) -> bool:
        """Make all the changes if every expected key has its expected value, or else none."""

    def drop(self, space: str) -> None:
        """Remove every key of a space."""

    def sync(self) -> None:
        """Return once as many replicas as the server was told to wait for have every write."""

    def close(self) -> None: ...
