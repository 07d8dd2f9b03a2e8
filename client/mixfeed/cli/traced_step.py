"""Reads a step's samples with their traces, in a few calls for any number of ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mixfeed.batch import Batch
from mixfeed.client import Client
from mixfeed.errors import InvalidArgument, StateMismatch
from mixfeed.info import JobInfo
from mixfeed.reports import SampleTrace

_ATTEMPTS = 5


@dataclass(frozen=True)
class TracedBatch:
    rank: int
    world_size: int
    digest: str
    traces: list[SampleTrace]
    samples: list[Any]


def read_step(
    client: Client, job_id: str, step: int, rank: int | None, world_size: int | None
) -> list[TracedBatch]:
    """Nothing is sealed, so an edit can land between two calls. Then all is read again."""
    for _ in range(_ATTEMPTS):
        job = client.get_job(job_id)
        ranks = job.world_size if world_size is None else world_size
        traces = client.trace_batch(job_id, step, rank=rank, world_size=ranks)
        if rank is None:
            batches = _whole_step(client, job_id, step, ranks)
        else:
            batches = [client.get_batch(job_id, rank, step, world_size=ranks, peek=True)]
        if _match(traces, batches) and _has_same_data(job, client.get_job(job_id)):
            per_rank = len(traces) // (ranks if rank is None else 1)
            return list(_by_rank(traces, batches, per_rank, ranks))
    raise StateMismatch(f"Step {step} of job {job_id!r} kept changing as it was read. Try again.")


def _whole_step(client: Client, job_id: str, step: int, world_size: int) -> list[Batch]:
    """Every world size gives the same samples, so read as the fewest ranks that can hold them."""

    def read_as(ranks: int) -> list[Batch]:
        return [
            client.get_batch(job_id, rank, step, world_size=ranks, peek=True)
            for rank in range(ranks)
        ]

    for ranks in (each for each in range(1, world_size) if world_size % each == 0):
        try:
            return read_as(ranks)
        except InvalidArgument:  # too large for one batch
            continue
    return read_as(world_size)


def _match(traces: list[SampleTrace], batches: list[Batch]) -> bool:
    return [(each.dataset, each.epoch, each.index, not each.is_padding) for each in traces] == [
        sample
        for each in batches
        for sample in zip(each.datasets, each.epochs, each.indices, each.mask.tolist(), strict=True)
    ]


def _has_same_data(before: JobInfo, after: JobInfo) -> bool:
    """A job that was deleted and made again can mean other data by the same names and indices."""

    def meaning(job: JobInfo) -> object:
        return job.seq_len, job.overlap, [(each.name, each.fingerprint) for each in job.datasets]

    return meaning(before) == meaning(after)


def _by_rank(
    traces: list[SampleTrace], batches: list[Batch], per_rank: int, world_size: int
) -> Iterator[TracedBatch]:
    parts = (part for batch in batches for part in batch.split(per_rank))
    for first, part in zip(range(0, len(traces), per_rank), parts, strict=True):
        own = traces[first : first + per_rank]
        samples = list(part.tokens) if hasattr(part, "tokens") else part.records()
        yield TracedBatch(own[0].rank, world_size, part.digest, own, samples)
