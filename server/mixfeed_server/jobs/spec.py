"""Checks what a user asks of a job, and fixes it as a recipe that never changes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import msgspec
import numpy as np

from mixfeed import checks
from mixfeed.errors import InvalidArgument
from mixfeed_server import mix
from mixfeed_server.datasets.description import Dataset, common_dtype, short_hash
from mixfeed_server.order.shuffle import ShuffleKind
from mixfeed_server.store.values import Part, Value

MAX_SEQ_LEN = 2**26
MAX_SEAL_AHEAD = 10**6

_BLOCK_BYTES = 2**23
_BLOCKS_PER_WINDOW = 64

ShuffleChoice = Literal["auto", "full", "blocks", "none"]


@dataclass(frozen=True, kw_only=True)
class Request:
    """A spec as it arrives, unchecked."""

    weights: Mapping[str, str]
    global_batch_size: int
    seed: int = 0
    schedule: str = "exact"
    shuffle: str = "auto"
    offset: int = 0
    seq_len: int | None = None
    overlap: int = 0
    on_exhausted: str = "repeat"
    seal_ahead: int = 0


class Spec(Part, frozen=True):
    """A checked request. Two requests ask for the same job if their specs are equal."""

    weights: dict[str, int]
    global_batch_size: int
    seed: int
    schedule: mix.Schedule
    shuffle: ShuffleChoice
    offset: int
    seq_len: int | None
    overlap: int
    on_exhausted: Literal["repeat"]
    seal_ahead: int


class Ingredient(Part, frozen=True):
    """A dataset as one job sees it. Choices that depend on the server are made once, here."""

    name: str
    fingerprint: str
    samples: int
    sample_bytes: int  # on average
    dtype: str
    shuffle: ShuffleKind
    block_size: int = 0  # in samples
    blocks_per_window: int = 0


class Recipe(Value, frozen=True):
    order_version: Literal[1]
    spec: Spec
    datasets: tuple[Ingredient, ...]  # in name order

    def hash(self) -> str:
        """Hash all that decides the samples, and nothing else. Saved loader states hold this."""
        spec = self.spec
        return short_hash(
            [
                self.order_version,
                [spec.weights, spec.global_batch_size, spec.seed, spec.schedule, spec.offset],
                [spec.seq_len, spec.overlap, spec.on_exhausted],
                [
                    [
                        each.name,
                        each.fingerprint,
                        each.shuffle,
                        each.block_size,
                        each.blocks_per_window,
                    ]
                    for each in self.datasets
                ],
            ]
        )

    def dtype(self) -> str:
        """Return the type of the job's tokens, or "" for records."""
        return common_dtype(each.dtype for each in self.datasets) if self.spec.seq_len else ""


def dataset_names(request: Request) -> list[str]:
    """Check the weights as far as that can be done without the datasets, and return their names."""
    return list(mix.parse_weights(checks.weight_texts(request.weights), lambda name: 1))


def make_recipe(request: Request, datasets: Mapping[str, Dataset]) -> Recipe:
    _check_window(request)
    samples = {name: _count_samples(request, dataset) for name, dataset in datasets.items()}
    schedule = checks.choice("schedule", request.schedule, mix.SCHEDULES)
    spec = Spec(
        weights=mix.parse_weights(request.weights, samples.__getitem__),
        global_batch_size=checks.integer(
            "global_batch_size", request.global_batch_size, 1, mix.MAX_GLOBAL_BATCH_SIZE
        ),
        seed=checks.integer("seed", request.seed, 0, checks.MAX_SEED),
        schedule=schedule,
        shuffle=checks.choice("shuffle", request.shuffle, get_args(ShuffleChoice)),
        offset=mix.check_offset(request.offset, schedule),
        seq_len=request.seq_len,
        overlap=request.overlap,
        on_exhausted=checks.choice("on_exhausted", request.on_exhausted, ["repeat"]),
        seal_ahead=checks.integer("seal_ahead", request.seal_ahead, 0, MAX_SEAL_AHEAD),
    )
    ingredients = (_ingredient(spec, datasets[name], samples[name]) for name in spec.weights)
    recipe = Recipe(order_version=1, spec=spec, datasets=tuple(ingredients))
    recipe.dtype()  # raises if there is none
    return recipe


def check_world_size(job_id: str, spec: Spec, world_size: int) -> int:
    total = spec.global_batch_size
    if total % checks.integer("world_size", world_size, 1):
        below = next(n for n in range(min(world_size, total), 0, -1) if total % n == 0)
        above = next((n for n in range(world_size, total + 1) if total % n == 0), None)
        raise InvalidArgument(
            f"world_size={world_size} does not divide global_batch_size={total} of job "
            f"{job_id!r}. Nearest sizes that do: {below}{f', {above}' if above else ''}."
        )
    return world_size


def spec_differences(old: Spec, new: Spec) -> str:
    as_dict = msgspec.structs.asdict
    return mix.differences(as_dict(old), as_dict(new), "in the job", "in this request")


def _check_window(request: Request) -> None:
    if request.seq_len is not None:
        checks.integer("seq_len", request.seq_len, 1, MAX_SEQ_LEN)
        checks.integer("overlap", request.overlap, 0, MAX_SEQ_LEN)
    elif request.overlap:
        raise InvalidArgument(f"overlap={request.overlap} needs seq_len, and token datasets.")


def _count_samples(request: Request, dataset: Dataset) -> int:
    if request.seq_len is None:
        if dataset.kind == "tokens":
            raise InvalidArgument(
                f"Dataset {dataset.name!r} holds tokens, so the job needs seq_len. "
                "A job mixes either tokens or records."
            )
        return dataset.size
    if dataset.kind == "records":
        raise InvalidArgument(
            f"Dataset {dataset.name!r} holds records, but seq_len={request.seq_len} asks for "
            "tokens. A job mixes either tokens or records."
        )
    if dataset.size < request.seq_len + request.overlap:
        raise InvalidArgument(
            f"Dataset {dataset.name!r} has {dataset.size:,} tokens, fewer than one sample of "
            f"seq_len={request.seq_len} and overlap={request.overlap}."
        )
    return (dataset.size - request.overlap) // request.seq_len


def _ingredient(spec: Spec, dataset: Dataset, samples: int) -> Ingredient:
    if spec.seq_len:
        sample_bytes = (spec.seq_len + spec.overlap) * np.dtype(dataset.dtype).itemsize
    else:
        sample_bytes = -(-dataset.byte_count // samples)
    by_blocks = spec.shuffle == "blocks"
    return Ingredient(
        name=dataset.name,
        fingerprint=dataset.fingerprint,
        samples=samples,
        sample_bytes=sample_bytes,
        dtype=dataset.dtype,
        shuffle="full" if spec.shuffle == "auto" else spec.shuffle,
        block_size=max(1, _BLOCK_BYTES // sample_bytes) if by_blocks else 0,
        blocks_per_window=_BLOCKS_PER_WINDOW if by_blocks else 0,
    )
