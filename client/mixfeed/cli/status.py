"""mixfeed job status"""

import itertools
import shutil
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from mixfeed import checks
from mixfeed.cli import output
from mixfeed.cli.history import history_json, print_history
from mixfeed.cli.jobs import progress_fields, spec_fields
from mixfeed.cli.output import counted, pass_count, percentage
from mixfeed.cli.parsing import add_command
from mixfeed.cli.watching import watch
from mixfeed.client import Client
from mixfeed.errors import InvalidArgument
from mixfeed.reports import JobStatus, RankStatus

_DEFAULT_INTERVAL = 2
_MOST_DATASETS, _MOST_ENTRIES, _MOST_LAGS = 20, 5, 3


def declare(group: Any) -> None:
    status = add_command(group, "status", "show a job's progress, mix and spec", _status, ("show",))
    status.add_argument("job_id", metavar="job")
    status.add_argument("--watch", action="store_true", help="go on until Ctrl-C or the job's end")
    status.add_argument(
        "--interval",
        type=float,
        metavar="SECONDS",
        help=f"between the reports of --watch (default: {_DEFAULT_INTERVAL})",
    )


def rank_lines(ranks: Sequence[RankStatus]) -> Iterator[str]:
    """The worst come first, and any number of ranks takes a few lines."""
    silent = [each.rank for each in ranks if each.step is None]
    if len(silent) == len(ranks):
        yield "none has reported"
        return
    by_lag: dict[int, list[int]] = {}
    for each in ranks:
        if each.step is not None and each.lag:
            by_lag.setdefault(each.lag, []).append(each.rank)
    level = [each.step for each in ranks if each.step is not None and not each.lag]
    if level:
        yield f"{len(level):,} of {len(ranks):,} at step {level[0]:,}"
    if silent:
        yield f"not reported: {_named(silent)}"
    lags = sorted(by_lag, reverse=True)
    for lag in lags[:_MOST_LAGS]:
        yield f"{counted(lag, 'step')} behind: {_named(by_lag[lag])}"
    if rest := [rank for lag in lags[_MOST_LAGS:] for rank in by_lag[lag]]:
        yield f"up to {counted(lags[_MOST_LAGS], 'step')} behind: {counted(len(rest), 'more rank')}"


def _named(ranks: Iterable[int]) -> str:
    """Ranks tend to lag a machine at a time, so runs of them are joined."""
    groups = itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in group] for _, group in groups]
    names = checks.listed(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"rank {names}" if (count := sum(map(len, runs))) == 1 else f"{count:,} ranks ({names})"


def _status(client: Client, flags: Namespace) -> None:
    if flags.watch:
        interval = _DEFAULT_INTERVAL if flags.interval is None else flags.interval
        watch(lambda: _report(client, flags), checks.seconds("interval", interval), flags.json)
    elif flags.interval is not None:
        raise InvalidArgument("--interval needs --watch.")
    else:
        _report(client, flags)


def _report(client: Client, flags: Namespace) -> bool:
    """Return whether the job is done."""
    status, history = client.job_status(flags.job_id), client.job_history(flags.job_id)
    job, latest, now = status.job, history[-_MOST_ENTRIES:], datetime.now(UTC)
    is_done = job.end_step is not None and job.cursor >= job.end_step
    if flags.json:
        more = {
            "time": now.isoformat(),
            "is_done": is_done,
            "steps_per_second": status.steps_per_second,
            "steps": status.steps,
            "mix": list(map(asdict, status.datasets)),
            "ranks": list(map(asdict, status.ranks)),
            "history": history_json(latest),
        }
        output.print_json(asdict(job) | more, indent=None if flags.watch else 2)
        return is_done

    fields = progress_fields(job) | {"pace": "done" if is_done else _pace(status)}
    if flags.watch:
        fields = {"time": f"{now:%Y-%m-%d %H:%M:%S} UTC"} | fields
    fields |= {"ranks": list(rank_lines(status.ranks)), "spec": _spec_lines(status)}
    output.print_fields(fields)
    print()
    _print_mix(status)
    print()
    print_history(latest)
    if earlier := len(history) - len(latest):
        print(f"and {earlier:,} earlier, which `mixfeed job history` lists")
    return is_done


def _pace(status: JobStatus) -> str:
    pace, job = status.steps_per_second, status.job
    if pace <= 0:
        return "not moving"
    text = f"{pace:,.2f} steps/s" if pace >= 1 else f"{1 / pace:,.1f} s/step"
    if job.end_step is None:
        return text
    minutes = round((job.end_step - job.cursor) / pace / 60)
    left = f"{minutes // 60:,} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min"
    return f"{text}, {f'about {left}' if minutes else 'under a minute'} to go"


def _spec_lines(status: JobStatus) -> list[str]:
    """These are packed, so that a watched report fits a small window."""
    fields = spec_fields(status.job) | {"weights": output.paired(status.job.weights) or None}
    text = " ".join(
        f"{name}=({value})" if "=" in str(value) else f"{name}={value}"
        for name, value in fields.items()
        if value is not None
    )
    width = max(min(shutil.get_terminal_size().columns, 100) - 10, 30)
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)


def _print_mix(status: JobStatus) -> None:
    largest = sorted(status.datasets, key=lambda each: (-each.target_share, -each.samples))
    infos = {each.name: each for each in status.job.datasets}
    output.print_table(
        ["DATASET", "TARGET", "ACTUAL", "SERVED", "SIZE", "PASSES", "SHUFFLE"],
        (
            [
                each.name,
                percentage(each.target_share),
                percentage(each.actual_share) if status.steps else None,
                each.samples,
                infos[each.name].samples,
                pass_count(each.passes),
                infos[each.name].shuffle,
            ]
            for each in largest[:_MOST_DATASETS]
        ),
    )
    if rest := largest[_MOST_DATASETS:]:
        print(f"and {counted(len(rest), 'more dataset')}, which --json lists")
