"""Where a DataBatcher gets its samples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from mixfeed import checks
from mixfeed.errors import InvalidArgument, NotFound


class Registry(Protocol):
    """Anything that gives each dataset's samples, in the same order every time.

    `get_iterator(name, offset=0)` starts at sample number `offset`, and is empty if that is past
    the end. It may be endless. Without an `offset` parameter, the batcher reads forward instead.
    An optional `size(name)` returns the number of samples, or None if it is not known.
    """

    def get_iterator(self, name: str, /) -> Iterable[Any]: ...


class DataRegistry:
    """A registry over lists, arrays or anything else that has a length and takes an index."""

    def __init__(self, datasets: Mapping[str, Sequence[Any]]) -> None:
        if not isinstance(datasets, Mapping):
            raise InvalidArgument(
                f"DataRegistry takes a mapping of names to sequences, not {checks.show(datasets)}."
            )
        for name, samples in datasets.items():
            if not (hasattr(samples, "__len__") and hasattr(samples, "__getitem__")):
                raise InvalidArgument(
                    f"Dataset {name!r} is a {type(samples).__name__}, which cannot be indexed. "
                    "Make it a list, or write a registry with get_iterator(name, offset=0)."
                )
        self._datasets = dict(datasets)

    def get_iterator(self, name: str, offset: int = 0) -> Iterator[Any]:
        samples = self._samples(name)
        return map(samples.__getitem__, range(checks.integer("offset", offset), len(samples)))

    def size(self, name: str) -> int:
        return len(self._samples(name))

    def _samples(self, name: str) -> Sequence[Any]:
        if name not in self._datasets:
            hint = checks.suggestion(name, self._datasets, "It has")
            raise NotFound(f"The registry has no dataset {checks.show(name)}. {hint}")
        return self._datasets[name]
