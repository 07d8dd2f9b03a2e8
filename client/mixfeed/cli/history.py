"""mixfeed job history"""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from mixfeed.cli.output import counted, paired, print_json, print_table
from mixfeed.cli.parsing import add_command
from mixfeed.client import Client
from mixfeed.reports import HistoryEntry


def declare(group: Any) -> None:
    history = add_command(group, "history", "list a job's stages, edits and forks", _history)
    history.add_argument("job_id", metavar="job")


def history_json(entries: Iterable[HistoryEntry]) -> list[dict[str, Any]]:
    return [asdict(entry) | {"time": entry.time.isoformat()} for entry in entries]


def print_history(entries: Iterable[HistoryEntry]) -> None:
    print_table(
        ["TIME (UTC)", "STEP", "KIND", "CHANGE", "NOTE"],
        (
            [
                f"{entry.time:%Y-%m-%d %H:%M:%S}",
                entry.at_step,
                entry.kind + " (withdrawn)" * entry.is_withdrawn,
                ", ".join(_changes(entry)),
                entry.note,
            ]
            for entry in entries
        ),
    )


def _history(client: Client, flags: Namespace) -> None:
    entries = client.job_history(flags.job_id)
    if flags.json:
        print_json(history_json(entries))
    else:
        print_history(entries)


def _changes(entry: HistoryEntry) -> Iterator[str]:
    if entry.weights:
        yield paired(entry.weights)
    if entry.global_batch_size:
        yield f"batch size {entry.global_batch_size:,}"
    if entry.ramp_steps:
        increment = f" by {entry.batch_size_increment:,}" if entry.batch_size_increment else ""
        yield f"ramp{increment} over {counted(entry.ramp_steps, 'step')}"
    if entry.parent:
        yield f"from {entry.parent}"
    if entry.skip_steps:
        yield f"skips {counted(entry.skip_steps, 'step')}"
    if entry.max_steps:
        yield f"at most {counted(entry.max_steps, 'step')}"
