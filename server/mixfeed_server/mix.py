"""What DataBatcher and the server's jobs both ask of a mix: its limits, weights and schedule."""

import re
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Literal, get_args

from mixfeed import checks
from mixfeed.errors import InvalidArgument
from mixfeed_server.order import MAX_POSITION
from mixfeed_server.order.exact import ExactPhase
from mixfeed_server.order.phases import Phase
from mixfeed_server.order.stochastic import MAX_SCAN, StochasticPhase
from mixfeed_server.order.weights import whole_weights

MAX_DATASETS = 20_000
MAX_GLOBAL_BATCH_SIZE = 2**20

Schedule = Literal["exact", "stochastic"]
SCHEDULES: tuple[Schedule, ...] = get_args(Schedule)
OnExhausted = Literal["repeat", "stop", "drop"]
POLICIES: tuple[OnExhausted, ...] = get_args(OnExhausted)

# Bounded, because Fraction("1e999999999") takes hours and coprime denominators multiply.
_NUMBER = re.compile(r"[+-]?(\d{1,9}/0*[1-9]\d{0,8}|(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?)")
_LONGEST_NUMBER = 400


def parse_weights(texts: Mapping[str, str], size_of: Callable[[str], int]) -> dict[str, int]:
    """Return whole weights in name order. `size_of` is asked only for weights of "size"."""
    if not 0 < len(texts) <= MAX_DATASETS:
        raise InvalidArgument(
            f"weights names {len(texts):,} datasets, but a mix has 1 to {MAX_DATASETS:,}."
        )
    by_size = [name for name, text in texts.items() if text == "size"]
    if 0 < len(by_size) < len(texts):
        raise InvalidArgument(
            f"The weight of {by_size[0]!r} is 'size', but other weights are numbers. "
            "Use 'size' for every dataset or for none."
        )
    weights = {
        name: size_of(name) if by_size else _parse_weight(name, text)
        for name, text in texts.items()
    }
    if not any(weights.values()):
        raise InvalidArgument("All weights are zero. Give at least one dataset a positive weight.")
    return whole_weights(weights)


def _parse_weight(name: str, text: str) -> Fraction | int:
    if text.isascii() and text.isdecimal() and len(text) <= _LONGEST_NUMBER:
        return int(text)  # a long schedule has a million of these
    if len(text) > _LONGEST_NUMBER or not _NUMBER.fullmatch(text):
        raise InvalidArgument(
            f"The weight of {name!r} is {checks.show(text)}. "
            "Use a finite number such as 3 or 0.7, or 'size'."
        )
    if (weight := Fraction(text)) < 0:
        raise InvalidArgument(f"The weight of {name!r} is negative ({text}). Use 0 or more.")
    return weight


def check_offset(offset: object, schedule: Schedule) -> int:
    offset = checks.integer("offset", offset, 0, MAX_POSITION)
    if schedule == "stochastic" and offset > MAX_SCAN:
        raise InvalidArgument(
            f"offset={offset} is past {MAX_SCAN:,}, the furthest that the stochastic schedule "
            "jumps, since it must hash every position on the way. The exact schedule has no "
            "such limit."
        )
    return offset


def check_rank(rank: object, world_size: int) -> int:
    rank = checks.integer("rank", rank)
    if rank >= world_size:
        raise InvalidArgument(
            f"rank={rank} is out of range: world_size={world_size} has ranks 0 to {world_size - 1}."
        )
    return rank


def first_phase(schedule: Schedule, weights: Mapping[str, int], seed: int) -> Phase:
    if schedule == "exact":
        return ExactPhase(0, weights, {})
    return StochasticPhase(0, weights, {}, seed)


def differences(
    old: Mapping[str, object], new: Mapping[str, object], old_label: str, new_label: str
) -> str:
    """Describe how two sets of settings differ. The text is empty if they do not."""

    def compare(path: str, first: object, second: object) -> Iterator[str]:
        if isinstance(first, Mapping) and isinstance(second, Mapping):
            for key in {**first, **second}:
                inner = f"{path}[{key!r}]" if path else key
                yield from compare(inner, first.get(key), second.get(key))
        elif first != second:
            shown = ["unset" if value is None else checks.show(value) for value in (first, second)]
            yield f"{path} is {shown[0]} {old_label} but {shown[1]} {new_label}"

    return checks.listed(compare("", old, new), "; ")
