"""Checks of users' arguments, shared by the client and the server so that both say the same."""

import difflib
import functools
import inspect
import numbers
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from fractions import Fraction
from typing import ParamSpec, TypeVar

from mixfeed.errors import InvalidArgument

Weight = int | float | Fraction | Decimal | str

MAX_NAME_LENGTH = 200
MAX_PREFETCH = 4096
MAX_SEED = 2**64 - 1
_MAX_INT64 = 2**63 - 1
_MOST_LISTED = 8

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Choice = TypeVar("_Choice", bound=str)


class _BadCall(InvalidArgument, TypeError):
    """Also what Python itself raises for a call that does not fit the signature."""


def show(value: object) -> str:
    """Return a repr that is short, whatever the value."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge number"  # Python refuses to print the very largest
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = MAX_NAME_LENGTH + 20
    shortener.maxlist = shortener.maxdict = _MOST_LISTED
    return shortener.repr(value)


def listed(items: Iterable[str], separator: str = ", ") -> str:
    """Join the first few items, and count the rest."""
    every = list(items)
    rest = len(every) - _MOST_LISTED
    return separator.join(every[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


def suggestion(word: object, known: Collection[str], label: str) -> str:
    """Return a sentence that names the likeliest of the known words, or else lists them."""
    if isinstance(word, str) and (close := difflib.get_close_matches(word[:300], known, n=1)):
        return f"Did you mean {close[0]!r}?"
    return f"{label}: {listed(map(repr, known)) or 'none'}."


def integer(field: str, value: object, low: int = 0, high: int = _MAX_INT64) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidArgument(f"{field}={show(value)} is not an integer.")
    if int(value) < low:
        raise InvalidArgument(f"{field}={show(int(value))} is out of range: the least is {low:,}.")
    if int(value) > high:
        raise InvalidArgument(f"{field}={show(int(value))} is out of range: the most is {high:,}.")
    return int(value)


def optional_integer(field: str, value: object, low: int = 0) -> int | None:
    return None if value is None else integer(field, value, low)


def seconds(field: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise InvalidArgument(f"{field}={show(value)} is not a positive number of seconds.")
    return min(float(value), 1e9)  # "for ever", but still a number that a lock can wait for


def boolean(field: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidArgument(f"{field}={show(value)} is neither True nor False.")
    return value


def text(field: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{field}={show(value)} is not a string.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidArgument(f"{field}={show(value)} is not valid Unicode.") from None
    return value


def name(field: str, value: object) -> str:
    value = text(field, value)
    if not (0 < len(value) <= MAX_NAME_LENGTH and value.isprintable() and value == value.strip()):
        raise InvalidArgument(
            f"{field}={show(value)} is not a valid name. Use 1 to {MAX_NAME_LENGTH} printable "
            "characters, with no space at either end."
        )
    return value


def function(field: str, value: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    if not callable(value):
        raise InvalidArgument(f"{field}={show(value)} is not a function.")
    return value


def path(field: str, value: object) -> str:
    value = text(field, os.fspath(value) if isinstance(value, os.PathLike) else value)
    if not value or "\0" in value:
        raise InvalidArgument(f"{field}={show(value)} is not a path.")
    return value


def keys(subject: str, table: object, known: Collection[str]) -> None:
    if not isinstance(table, Mapping):
        raise InvalidArgument(f"{subject} is {show(table)}, not a mapping of options.")
    for key in table:
        if key not in known:
            hint = suggestion(key, known, "The options are")
            raise InvalidArgument(f"{subject} has an unknown option {show(key)}. {hint}")


@contextmanager
def blamed_on(part: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(f"{part}: {error}") from None


def choice(field: str, value: object, choices: Collection[_Choice]) -> _Choice:
    for known in choices:
        if isinstance(value, str) and value == known:
            return known
    raise InvalidArgument(
        f"{field}={show(value)} is not supported. Choose from {', '.join(map(repr, choices))}."
    )


def weight_texts(weights: object) -> dict[str, str]:
    """Return the weights as they were typed, so that 0.7 can mean exactly 7/10."""
    if not isinstance(weights, Mapping):
        raise InvalidArgument(
            f"weights={show(weights)} is not a mapping of dataset names to weights, "
            'such as {"web": 5, "code": 3}.'
        )
    return {name("dataset", key): _weight_text(key, weight) for key, weight in weights.items()}


def _weight_text(dataset: str, weight: object) -> str:
    is_number = isinstance(weight, numbers.Real | Decimal) and not isinstance(weight, bool)
    is_printable = not isinstance(weight, int) or weight.bit_length() < 1000
    if not (isinstance(weight, str) or (is_number and is_printable)):
        raise InvalidArgument(
            f"The weight of {dataset!r} is {show(weight)}, which is not a usable number."
        )
    return text("weight", str(weight))


def known_options(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Answer a misspelt or missing argument with a mixfeed error that suggests the fix."""
    signature = inspect.signature(function)
    options = [option for option in signature.parameters if option != "self"]
    title = function.__qualname__.removesuffix(".__init__").rpartition(".")[2]

    @functools.wraps(function)
    def checked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        for option in kwargs:
            if option not in options:
                hint = suggestion(option, options, "Its options")
                raise _BadCall(f"{title}() has no option {show(option)}. {hint}")
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise _BadCall(f"{title}(): {error}.") from None
        return function(*args, **kwargs)

    return checked
