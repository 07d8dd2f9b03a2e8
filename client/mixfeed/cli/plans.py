"""mixfeed job plan"""

from argparse import Namespace
from dataclasses import asdict
from typing import Any

from mixfeed import checks
from mixfeed.cli.charts.files import chart_writer
from mixfeed.cli.charts.layers import chart_of
from mixfeed.cli.charts.terminal import print_chart
from mixfeed.cli.datasets import datasets_added
from mixfeed.cli.job_file import read_job_file
from mixfeed.cli.output import counted, pass_count, percentage, print_json, print_table
from mixfeed.cli.parsing import add_command, add_number
from mixfeed.cli.steering import add_edit_flags, edit_options
from mixfeed.client import Client
from mixfeed.errors import InvalidArgument
from mixfeed.reports import JobPlan


def declare(group: Any) -> None:
    plan = add_command(group, "plan", "work out what a job serves of each dataset", _plan)
    plan.add_argument("job_id", nargs="?", metavar="job")
    plan.add_argument("-f", "--file", metavar="JOB.toml", help="plan a job that is not yet created")
    add_number(plan, "--steps", "how many to count (default: to the end, or past every change)")
    plan.add_argument(
        "--chart",
        metavar="FILE",
        help="write the chart as .svg, or with matplotlib as .png or .pdf",
    )
    add_edit_flags(plan, "an edit to try out, which is not made")


def _plan(client: Client, flags: Namespace) -> None:
    if (flags.job_id is None) == (flags.file is None):
        raise InvalidArgument("Give either the name of a job that exists, or --file JOB.toml.")
    # Registering datasets can take hours, so what can be refused is refused first.
    write_chart = None if flags.chart is None else chart_writer(flags.chart)
    edit = edit_options(flags) or None
    ranks = checks.optional_integer("world_size", flags.world_size, 1)
    if ranks and (flags.global_batch_size or 0) % ranks:
        raise InvalidArgument(
            f"--world-size {ranks} does not divide --global-batch-size {flags.global_batch_size}."
        )
    added: list[str] = []
    if flags.file is None:
        name = flags.job_id
        plan = client.plan_job(name, edit=edit, steps=flags.steps)
    else:
        name = flags.file
        plan, added = _plan_file(client, flags, edit)

    title = f"{name}{' with the proposed edit' if edit else ''}"
    chart = chart_of(plan, title)
    if write_chart:
        write_chart(chart)
    if flags.json:
        print_json(asdict(plan) | {"added_datasets": added, "chart": flags.chart})
        return
    ending = "never ends" if plan.end_step is None else f"has {counted(plan.end_step, 'step')}"
    part = "all" if plan.steps == plan.end_step else f"the first {counted(plan.steps, 'step')}"
    print(f"{chart.title}: {part} of a job that {ending}.")
    if plan.is_estimate:
        print("The schedule is stochastic, so these are the expected counts.")
    print()
    _print_datasets(plan)
    if plan.steps:
        print()
        print_chart(chart)
    if added:
        names = checks.listed(map(repr, added))
        print(f"\nThese datasets were registered, and stay until they are removed: {names}.")
    if write_chart:
        print(f"\nWrote the chart to {flags.chart!r}.")


def _plan_file(
    client: Client, flags: Namespace, edit: dict[str, Any] | None
) -> tuple[JobPlan, list[str]]:
    spec = read_job_file(flags.file)
    for option in ("weights", "global_batch_size"):
        if option not in spec:
            raise InvalidArgument(f"{flags.file!r} needs to set {option}.")
    for option in ("job_id", "world_size"):
        spec.pop(option, None)
    with datasets_added(client, spec.pop("datasets", {})) as added:
        return client.plan_job(spec=spec, edit=edit, steps=flags.steps), added


def _print_datasets(plan: JobPlan) -> None:
    datasets = plan.datasets
    columns: dict[str, list[object]] = {
        "DATASET": [each.name for each in datasets],
        "SAMPLES": [each.samples for each in datasets],
        "TOKENS": [each.tokens for each in datasets],
        "PASSES": [pass_count(each.passes) for each in datasets],
        "SHARE": [percentage(each.share) for each in datasets],
        "REPEATS AT": [each.repeats_at_step for each in datasets],
        "RUNS OUT AT": [each.runs_out_at_step for each in datasets],
    }
    if all(each.tokens is None for each in datasets):
        del columns["TOKENS"]
    print_table(list(columns), zip(*columns.values(), strict=True))
