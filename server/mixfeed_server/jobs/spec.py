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

MAX_BATCH_BYTES = 2**30  # a protobuf message cannot pass 2 GiB
MAX_SEQ_LEN = 2**26
MAX_SEAL_AHEAD = 10**6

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
    block_edges: tuple[int, ...] = ()  # where each block starts, in samples, and the end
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
                        each.block_edges,
                        each.blocks_per_window,
                    ]
                    for each in self.datasets
                ],
            ]
        )

    def dtype(self) -> str:
        """Return the type of the job's tokens, or "" for records."""
        return common_dtype(each.dtype for each in self.datasets) if self.spec.seq_len else ""

    def sample_bytes(self) -> int:
        """Return a sample's size: exactly for tokens, and on average for records."""
        spec = self.spec
        if spec.seq_len:
            return (spec.seq_len + spec.overlap) * np.dtype(self.dtype()).itemsize
        total = sum(spec.weights[each.name] * each.sample_bytes for each in self.datasets)
        return max(1, total // sum(spec.weights.values()))


def dataset_names(request: Request) -> list[str]:
    """Check the weights as far as that can be done without the datasets, and return their names."""
    return list(mix.parse_weights(checks.weight_texts(request.weights), lambda name: 1))


def make_spec(request: Request, datasets: Mapping[str, Dataset]) -> Spec:
    _check_window(request)
    samples = {name: count_samples(request, dataset) for name, dataset in datasets.items()}
    schedule = checks.choice("schedule", request.schedule, mix.SCHEDULES)
    if request.seq_len:
        common_dtype(dataset.dtype for dataset in datasets.values())  # raises if there is none
    return Spec(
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


def check_batch_bytes(byte_count: int) -> None:
    if byte_count > MAX_BATCH_BYTES:
        raise InvalidArgument(
            f"One rank's batch would take {byte_count:,} bytes, and the most is "
            f"{MAX_BATCH_BYTES:,}. Use a larger world_size, or a smaller batch."
        )


def spec_differences(old: Spec, new: Spec) -> str:
    as_dict = msgspec.structs.asdict
    return mix.differences(as_dict(old), as_dict(new), "in the job", "in this request")


def _check_window(request: Request) -> None:
    if request.seq_len is not None:
        checks.integer("seq_len", request.seq_len, 1, MAX_SEQ_LEN)
        checks.integer("overlap", request.overlap, 0, MAX_SEQ_LEN)
    elif request.overlap:
        raise InvalidArgument(f"overlap={request.overlap} needs seq_len, and token datasets.")


def count_samples(request: Request | Spec, dataset: Dataset) -> int:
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
