"""mixfeed batch ..."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from mixfeed.batch import Batch
from mixfeed.cli.output import print_json, print_table, to_json
from mixfeed.cli.parsing import add_command, add_group
from mixfeed.client import Client

_PREVIEW_LENGTH = 60


def declare(groups: Any) -> None:
    group = add_group(groups, "batch", "look at batches")
    show = add_command(group, "show", "show a step's samples, with no effect on the job", _show)
    show.add_argument("job_id", metavar="job")
    show.add_argument("--step", type=int, required=True, metavar="N")
    show.add_argument("--rank", type=int, metavar="N", help="default: every rank")
    show.add_argument("--world-size", type=int, metavar="N", help="default: the job's")


def _show(client: Client, flags: Namespace) -> None:
    def peek(rank: int, world_size: int | None) -> Batch:
        return client.get_batch(flags.job_id, rank, flags.step, world_size=world_size, peek=True)

    batches = [peek(flags.rank or 0, flags.world_size)]
    world_size = batches[0].world_size
    if flags.rank is None:
        batches += [peek(rank, world_size) for rank in range(1, world_size)]

    if flags.json:
        ranks = [
            {"rank": b.rank, "digest": b.digest, "samples": list(_samples(b))} for b in batches
        ]
        print_json(
            {"job_id": flags.job_id, "step": flags.step, "world_size": world_size, "batches": ranks}
        )
        return
    print_table(["RANK", "DIGEST"], ([batch.rank, batch.digest] for batch in batches))
    print()
    print_table(
        ["RANK", "DATASET", "EPOCH", "INDEX", "SAMPLE"],
        (
            [batch.rank, each["dataset"], each["epoch"], each["index"], _preview(each["sample"])]
            for batch in batches
            for each in _samples(batch)
        ),
    )


def _samples(batch: Batch) -> Iterator[dict[str, Any]]:
    samples = batch.tokens.tolist() if hasattr(batch, "tokens") else batch.records()
    for row in zip(batch.datasets, batch.epochs, batch.indices, samples, strict=True):
        yield dict(zip(("dataset", "epoch", "index", "sample"), row, strict=True))


def _preview(sample: object) -> str:
    text = to_json(sample, ensure_ascii=False)
    return text if len(text) <= _PREVIEW_LENGTH else text[: _PREVIEW_LENGTH - 3] + "..."
