"""What a round records. Each process appends to its own file, so a kill tears only a last line."""

import os
from typing import NamedTuple

import msgspec


class Sample(NamedTuple):
    dataset: str
    epoch: int
    index: int
    content: str
    is_real: bool = True


class _Event(msgspec.Struct, tag=True, frozen=True):
    pass


class Launched(_Event):
    """A *run* is one launch of all of a job's ranks. `step` is what its checkpoint had trained."""

    job: str
    run: int
    world_size: int
    step: int


class Seen(_Event):
    job: str
    run: int
    step: int
    rank: int
    world_size: int
    digest: str
    samples: tuple[Sample, ...]


class Ended(_Event):
    job: str
    run: int
    rank: int
    step: int


class Edited(_Event):
    job: str
    at_step: int
    weights: dict[str, int]
    global_batch_size: int


class Failed(_Event):
    who: str
    error: str


class Injected(_Event):
    kind: str
    target: str
    recovery_seconds: float


class FinalReading(_Event):
    """A job as a new server tells it after the faults, in global batches from step 0."""

    job: str
    spec: dict
    edits: list[Edited]
    steps: list[tuple[Sample, ...]]
    has_ended: bool


Event = Launched | Seen | Ended | Edited | Failed | Injected | FinalReading


def record(folder, event):
    with (folder / f"{os.getpid()}.jsonl").open("ab", buffering=0) as file:
        file.write(msgspec.json.encode(event) + b"\n")


def load(folder):
    """Return all events, each process's in order."""
    decode = msgspec.json.Decoder(Event).decode
    return [
        decode(line)
        for path in sorted(folder.glob("*.jsonl"))
        for line in path.read_bytes().split(b"\n")[:-1]
    ]
