"""What is fixed when a job is created, and never changes."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from mixfeed_server import mix
from mixfeed_server.order.shuffle import ShuffleKind
from mixfeed_server.store.values import Part, Value

ShuffleChoice = Literal["auto", "full", "blocks", "none"]
LastBatch = Literal["drop", "pad"]


class Change(Part, frozen=True, omit_defaults=True):
    """New weights, a new batch size or both: a stage of the spec, or an edit."""

    at_step: int  # a stream step, which no fork moves
    weights: dict[str, int] = msgspec.field(default_factory=dict)  # empty: unchanged
    global_batch_size: int = 0  # zero: unchanged
    ramp_steps: int = 0
    batch_size_increment: int = 0
    note: str = ""

    def reweighting(self) -> tuple[Mapping[str, int], int]:
        return self.weights, self.ramp_steps

    def resizing(self) -> tuple[int, int, int]:
        return self.global_batch_size, self.ramp_steps, self.batch_size_increment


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
    on_exhausted: mix.OnExhausted | dict[str, mix.OnExhausted]
    max_epochs: int | dict[str, int]
    last_batch: LastBatch
    max_steps: int | None
    seal_ahead: int
    stages: tuple[Change, ...]

    def policy(self, name: str) -> mix.OnExhausted:
        choice = self.on_exhausted
        return choice if isinstance(choice, str) else choice.get(name, "repeat")

    def epochs(self, name: str) -> int:
        """Return the passes after which a dataset that does not repeat has run out."""
        choice = self.max_epochs
        return choice if isinstance(choice, int) else choice.get(name, 1)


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
    time: float
    spec: Spec
    datasets: tuple[Ingredient, ...]  # of the spec and its stages
