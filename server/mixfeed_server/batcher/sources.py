"""Reads datasets from a registry by draw, and finds out their lengths on the way."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mixfeed import checks
from mixfeed.errors import DatasetChanged, InvalidArgument
from mixfeed_server.batcher.registry import Registry

_NOTHING = object()


class RanOut(Exception):
    """A dataset that does not repeat has no sample for this draw."""


@dataclass(frozen=True)
class Lengths:
    """What is known of the datasets' lengths. It is replaced, never changed, so that a failed
    batch can be undone by keeping the old one."""

    known: Mapping[str, int]
    jumped: frozenset[str] = frozenset()
    """Datasets of unknown length that `offset` jumped into, perhaps past their end."""


class Sources:
    def __init__(self, registry: Registry) -> None:
        if not callable(getattr(registry, "get_iterator", None)):
            raise InvalidArgument(
                f"The registry, a {type(registry).__name__}, has no get_iterator(name, offset=0). "
                "Wrap a dict of lists in DataRegistry."
            )
        self._registry = registry
        self._get_iterator: Callable[..., Iterable[Any]] = registry.get_iterator
        self._seeks = _takes_offset(registry.get_iterator)
        self.lengths = Lengths({})

    def stated_lengths(self, names: Iterable[str]) -> dict[str, int]:
        """Return the lengths that the registry's optional `size` method gives."""
        size = getattr(self._registry, "size", None)
        sizes = {name: size(name) for name in names} if callable(size) else {}
        return {
            name: checks.integer(f"size({name!r})", length)
            for name, length in sizes.items()
            if length is not None
        }

    def samples(self, name: str, draw: int, repeat: bool) -> Iterator[Any]:
        """Yield a dataset's samples from `draw` on. Never stops: it repeats, or raises RanOut."""
        if name not in self.lengths.known:
            draw = yield from self._first_pass(name, draw)
        length = self.lengths.known[name]
        if repeat and not length:
            raise empty_dataset_error(name)
        while repeat or draw < length:
            index = start = draw % length
            for sample in itertools.islice(self._open(name, start), length - start):
                index += 1
                yield sample
            if index < length:
                raise _shrunk(name, f"{length:,}", index)
            draw += length - start
        raise RanOut(name)

    def find_end_before(self, name: str, draw: int) -> None:
        """Learn the dataset's length if it is below `draw`."""
        if draw and name not in self.lengths.known and not self._has(name, draw - 1):
            self._learn(name, self._search_length(name, draw - 1))

    def _first_pass(self, name: str, draw: int) -> Generator[Any, None, int]:
        """Yield until the iterator ends, learn the length from that, and return the next draw."""
        start = draw
        for sample in self._open(name, draw):
            if name in self.lengths.jumped:
                self.lengths = replace(self.lengths, jumped=self.lengths.jumped - {name})
            draw += 1
            yield sample
        if name in self.lengths.jumped:
            self._learn(name, self._search_length(name, draw))
        elif draw == start > 0 and not self._has(name, draw - 1):
            raise _shrunk(name, f"at least {draw:,}", draw - 1)
        else:
            self._learn(name, draw)
        return draw

    def _search_length(self, name: str, at_most: int) -> int:
        if not self._seeks:
            return sum(1 for _ in self._open(name, 0))
        at_least = 0
        while at_least < at_most:
            middle = (at_least + at_most) // 2
            if self._has(name, middle):
                at_least = middle + 1
            else:
                at_most = middle
        return at_least

    def _learn(self, name: str, length: int) -> None:
        self.lengths = Lengths({**self.lengths.known, name: length}, self.lengths.jumped - {name})

    def _has(self, name: str, index: int) -> bool:
        return next(self._open(name, index), _NOTHING) is not _NOTHING

    def _open(self, name: str, offset: int) -> Iterator[Any]:
        if self._seeks:
            return iter(self._get_iterator(name, offset=offset))
        if offset:
            warnings.warn(
                f"The registry's get_iterator takes no offset, so dataset {name!r} is read from "
                "its start to find its place. Add `offset=0` to get_iterator to resume at once.",
                stacklevel=1,
            )
        return itertools.islice(self._get_iterator(name), offset, None)


def _shrunk(name: str, length: str, index: int) -> DatasetChanged:
    return DatasetChanged(
        f"Dataset {name!r} had {length} samples, but now it has none at index {index:,}. "
        "get_iterator must start the same samples anew on every call."
    )


def empty_dataset_error(name: str) -> InvalidArgument:
    return InvalidArgument(
        f"Dataset {name!r} is empty, so it cannot repeat. Give it weight 0, or use "
        "on_exhausted='drop'."
    )


def _takes_offset(get_iterator: Callable[..., object]) -> bool:
    try:
        inspect.signature(get_iterator).bind("name", offset=0)
    except TypeError:
        return False
    except ValueError:  # compiled code may have no signature: trust the protocol
        pass
    return True
