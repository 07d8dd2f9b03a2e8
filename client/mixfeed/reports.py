"""What the server says about a job's history, progress, budget and samples."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from mixfeed.info import JobInfo, build, job_info
from mixfeed_proto.v1 import mixfeed_pb2 as pb


@dataclass(frozen=True)
class HistoryEntry:
    kind: str
    """One of "created", "stage", "edit", "withdrawal" and "fork"."""
    at_step: int
    time: datetime
    note: str
    weights: dict[str, int]
    global_batch_size: int | None
    ramp_steps: int
    batch_size_increment: int | None
    is_withdrawn: bool
    parent: str
    skip_steps: int
    max_steps: int | None


@dataclass(frozen=True)
class DatasetStatus:
    name: str
    target_share: float
    """By the weights of the last step counted."""
    actual_share: float
    """Of the samples since those weights came into force."""
    samples: int
    passes: float


@dataclass(frozen=True)
class RankStatus:
    rank: int
    step: int | None
    """Its next step, or None if it has not reported since the last launch."""
    lag: int
    """How many steps it is behind the foremost rank."""


@dataclass(frozen=True)
class JobStatus:
    job: JobInfo
    steps_per_second: float
    steps: int
    """How many steps `datasets` counts: up to the cursor or, if no loader reports, the seal."""
    datasets: tuple[DatasetStatus, ...]
    ranks: tuple[RankStatus, ...]


@dataclass(frozen=True)
class DatasetPlan:
    name: str
    samples: int
    tokens: int | None
    passes: float
    share: float
    repeats_at_step: int | None
    """The step that holds the first sample of its second pass."""
    runs_out_at_step: int | None
    """The step that holds the last sample that "stop" or "drop" allows it."""
    samples_by_period: tuple[int, ...] = field(repr=False)


@dataclass(frozen=True)
class JobPlan:
    steps: int
    """The plan counts the steps below this one."""
    end_step: int | None
    is_estimate: bool
    """True for the stochastic schedule, whose counts are the expected ones."""
    datasets: tuple[DatasetPlan, ...]
    period_edges: tuple[int, ...] = field(repr=False)
    """The step at which each period starts, then `steps`."""


@dataclass(frozen=True)
class SampleSource:
    path: str
    unit: str
    """Either "line" or "row", or empty for a file that is only a run of tokens."""
    first: int | None
    last: int | None
    """The lines or rows, counted from 1."""
    token_start: int | None
    token_stop: int | None
    """Among the tokens that the file gives, counted from 0."""


@dataclass(frozen=True)
class SampleTrace:
    rank: int
    slot: int
    dataset: str
    epoch: int
    index: int
    is_padding: bool
    sources: tuple[SampleSource, ...]
    text: str | None
    """The start of a window of tokens, decoded, if the server tokenised its dataset."""


@dataclass(frozen=True)
class Occurrence:
    step: int
    rank: int
    slot: int
    epoch: int
    index: int
    is_sealed: bool
    """If not, an edit may still move it."""


def history_entry(message: pb.HistoryEntry) -> HistoryEntry:
    time, weights = datetime.fromtimestamp(message.time, UTC), dict(sorted(message.weights.items()))
    return build(HistoryEntry, message, time=time, weights=weights)


def job_status(message: pb.JobStatus) -> JobStatus:
    datasets = tuple(build(DatasetStatus, each) for each in message.datasets)
    ranks = tuple(build(RankStatus, each) for each in message.ranks)
    return build(JobStatus, message, job=job_info(message.job), datasets=datasets, ranks=ranks)


def job_plan(message: pb.JobPlan) -> JobPlan:
    datasets = tuple(
        build(DatasetPlan, each, tokens=each.samples * message.seq_len if message.seq_len else None)
        for each in message.datasets
    )
    return build(JobPlan, message, datasets=datasets)


def sample_trace(message: pb.SampleTrace) -> SampleTrace:
    return build(
        SampleTrace, message, sources=tuple(build(SampleSource, each) for each in message.sources)
    )
