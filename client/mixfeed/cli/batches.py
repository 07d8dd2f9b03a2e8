"""mixfeed batch ..."""

import itertools
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import numpy as np

from mixfeed.cli.output import print_json, print_table, printable, shortened, to_json
from mixfeed.cli.parsing import add_command, add_group, add_number, given
from mixfeed.cli.traced_step import TracedBatch, read_step
from mixfeed.client import Client
from mixfeed.errors import InvalidArgument
from mixfeed.reports import SampleSource, SampleTrace

_PREVIEW_LENGTH = 60
_MOST_SOURCES = 3


def declare(groups: Any) -> None:
    group = add_group(groups, "batch", "trace samples to their files, and back")
    show = add_command(group, "show", "show a step's samples, with no effect on the job", _show)
    add_number(show, "--step", "the step to show", required=True)
    add_number(show, "--rank", "default: every rank")

    find = add_command(group, "find", "list the steps that hold a sample", _find)
    find.add_argument("--dataset", required=True, metavar="NAME")
    find.add_argument("--file", metavar="PATH", help="or enough of its end to be unique")
    place = find.add_mutually_exclusive_group(required=True)
    add_number(place, "--index", "a sample's index in its dataset")
    add_number(place, "--line", "a line of the file, from 1")
    add_number(place, "--row", "a row of the file, from 1")
    add_number(place, "--token", "a token of the file, from 0")
    add_number(find, "--start-step", "the first step to search (0)")
    add_number(find, "--stop-step", "default: the end, or the first find after the seal")

    for command in (show, find):
        command.add_argument("job_id", metavar="job")
        add_number(command, "--world-size", "default: the job's")


def _show(client: Client, flags: Namespace) -> None:
    batches = read_step(client, flags.job_id, flags.step, flags.rank, flags.world_size)
    if flags.json:
        step = {"job_id": flags.job_id, "step": flags.step, "world_size": batches[0].world_size}
        print_json(step | {"batches": list(map(_batch_json, batches))})
        return
    paths = {source.path for batch in batches for each in batch.traces for source in each.sources}
    folder = _common_folder(paths)
    print_table(["RANK", "DIGEST"], ([batch.rank, batch.digest] for batch in batches))
    print(f"\nFiles are in {printable(folder)}\n" if folder else "")
    print_table(
        ["RANK", "SLOT", "DATASET", "PASS", "INDEX", "SOURCE", "SAMPLE"],
        (
            [
                each.rank,
                each.slot,
                each.dataset,
                each.epoch + 1,
                each.index,
                _sources(each, folder),
                "(padding) " * each.is_padding + _preview(each, sample),
            ]
            for batch in batches
            for each, sample in zip(batch.traces, batch.samples, strict=True)
        ),
    )


def _batch_json(batch: TracedBatch) -> dict[str, Any]:
    pairs = zip(batch.traces, batch.samples, strict=True)
    samples = [asdict(trace) | {"sample": sample} for trace, sample in pairs]
    return {"rank": batch.rank, "digest": batch.digest, "samples": samples}


def _common_folder(paths: set[str]) -> str:
    """`os.path.commonpath` would mangle URLs."""
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return "".join(f"{names[0]}/" for names in shared)


def _sources(trace: SampleTrace, folder: str) -> str:
    places = [_place(source, folder) for source in trace.sources]
    if len(places) > _MOST_SOURCES:
        places[1:-1] = [f"{len(places) - 2:,} files"]
    return " + ".join(places)


def _place(source: SampleSource, folder: str) -> str:
    parts = [source.path.removeprefix(folder)]
    if source.first is not None:
        lines = f"s {source.first}-" if source.first != source.last else " "
        parts.append(f"{source.unit}{lines}{source.last}")
    if source.token_start is not None:
        parts.append(f"tokens {source.token_start}:{source.token_stop}")
    return " ".join(parts)


def _preview(trace: SampleTrace, sample: object) -> str:
    if trace.text is not None:
        sample = trace.text
    elif isinstance(sample, np.ndarray) and sample.ndim:
        sample = sample[:_PREVIEW_LENGTH]
    return shortened(to_json(sample, ensure_ascii=False), _PREVIEW_LENGTH)


def _find(client: Client, flags: Namespace) -> None:
    if flags.index is not None and flags.file is not None:
        raise InvalidArgument(
            "--index counts through the whole dataset. With --file, give --line, --row or --token."
        )
    options = ("index", "file", "line", "row", "token", "start_step", "stop_step", "world_size")
    found = client.find_sample(flags.job_id, flags.dataset, **given(flags, *options))
    if flags.json:
        print_json(list(map(asdict, found)))
    elif not found:
        print(f"None of the steps searched in job {flags.job_id!r} holds it.")
    else:
        print_table(
            ["STEP", "RANK", "SLOT", "PASS", "INDEX", "SEALED"],
            (
                [e.step, e.rank, e.slot, e.epoch + 1, e.index, "yes" if e.is_sealed else "no"]
                for e in found
            ),
        )
