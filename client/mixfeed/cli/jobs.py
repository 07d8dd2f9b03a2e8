"""mixfeed job create, list and delete"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from mixfeed.cli.datasets import datasets_added
from mixfeed.cli.job_file import read_job_file
from mixfeed.cli.output import paired, percentage, print_fields, print_json, print_table
from mixfeed.cli.parsing import add_command, by_dataset, given, integer
from mixfeed.client import Client
from mixfeed.errors import InvalidArgument
from mixfeed.info import JobInfo

_OPTIONS: dict[str, tuple[Callable[[str], object], str]] = {
    "global_batch_size": (integer, "samples per step, over all ranks"),
    "world_size": (integer, "the default number of ranks (1)"),
    "seed": (integer, "selects the shuffles (0)"),
    "schedule": (str, "exact (default) or stochastic"),
    "shuffle": (str, "auto (default), full, blocks or none"),
    "offset": (integer, "the position at which step 0 starts (0)"),
    "seq_len": (integer, "tokens per sample, for token datasets"),
    "overlap": (integer, "extra tokens per sample; 1 gives next-token labels (0)"),
    "last_batch": (str, "drop (default) or pad an incomplete last step"),
    "max_steps": (integer, "end the job after this many steps"),
    "seal_ahead": (integer, "steps that can be served while the store is down (0)"),
}
_OPTIONS_BY_DATASET = {
    "--weights": ("DATASET=WEIGHT", "such as web=5 code=3"),
    "--on-exhausted": ("[DATASET=]POLICY", "repeat (default), stop or drop"),
    "--max-epochs": ("[DATASET=]N", "the passes before stop or drop applies (1)"),
}


def declare(group: Any) -> None:
    create = add_command(group, "create", "create a job from flags or a TOML file", _create)
    create.add_argument("job_id", nargs="?", metavar="job", help="the job's name")
    create.add_argument("-f", "--file", metavar="JOB.toml", help="flags override what it says")
    for flag, (metavar, summary) in _OPTIONS_BY_DATASET.items():
        create.add_argument(flag, nargs="+", action="extend", metavar=metavar, help=summary)
    for option, (kind, summary) in _OPTIONS.items():
        metavar = "N" if kind is integer else "NAME"
        create.add_argument(
            f"--{option.replace('_', '-')}", type=kind, metavar=metavar, help=summary
        )
    add_command(group, "list", "list the jobs", _list)
    delete = add_command(group, "delete", "forget a job and its cursor", _delete)
    delete.add_argument("job_id", metavar="job")


def progress_fields(job: JobInfo) -> dict[str, object]:
    return {
        "job": job.job_id,
        "cursor": job.cursor,
        "seal": job.seal if job.seal >= 0 else "nothing served yet",
        "end": "never" if job.end_step is None else job.end_step,
    }


def spec_fields(job: JobInfo) -> dict[str, object]:
    """Options that do not apply to the job are None."""
    fields = {option: getattr(job, option) for option in (*_OPTIONS, "on_exhausted", "max_epochs")}
    fields["seed"] = str(job.seed)
    if job.seq_len is None:
        fields["overlap"] = None
    if job.on_exhausted == "repeat":
        fields["last_batch"] = None
    return {name: paired(each) if isinstance(each, dict) else each for name, each in fields.items()}


def _create(client: Client, flags: Namespace) -> None:
    options = read_job_file(flags.file) if flags.file else {}
    options |= given(flags, "job_id", *_OPTIONS)
    if flags.weights:
        options["weights"] = by_dataset("--weights", flags.weights, "WEIGHT")
    if flags.on_exhausted:
        options["on_exhausted"] = _one_or_each("--on-exhausted", flags.on_exhausted, "POLICY", str)
    if flags.max_epochs:
        options["max_epochs"] = _one_or_each("--max-epochs", flags.max_epochs, "N", integer)
    required = {
        "job_id": "a name",
        "weights": "--weights",
        "global_batch_size": "--global-batch-size",
    }
    for option, flag in required.items():
        if option not in options:
            raise InvalidArgument(f"The job needs {flag}, or a --file that sets {option}.")
    with datasets_added(client, options.pop("datasets", {})):
        job = client.create_job(**options)
    _print_job(job, flags)


def _one_or_each(
    flag: str, words: list[str], meaning: str, convert: Callable[[str], object]
) -> object:
    is_for_all = len(words) == 1 and "=" not in words[0]
    texts = {"": words[0]} if is_for_all else by_dataset(flag, words, meaning)
    try:
        values = {name: convert(text) for name, text in texts.items()}
    except ValueError:
        raise InvalidArgument(f"{flag} takes whole numbers, such as 2 or web=2.") from None
    return values[""] if is_for_all else values


def _list(client: Client, flags: Namespace) -> None:
    jobs = client.list_jobs()
    if flags.json:
        print_json([asdict(job) for job in jobs])
        return
    print_table(
        ["JOB", "CURSOR", "SEAL", "BATCH", "RANKS", "WEIGHTS"],
        (
            [j.job_id, j.cursor, j.seal, j.global_batch_size, j.world_size, paired(j.weights)]
            for j in jobs
        ),
    )


def _delete(client: Client, flags: Namespace) -> None:
    client.delete_job(flags.job_id)
    if flags.json:
        print_json({"deleted": flags.job_id})
    else:
        print(f"Deleted job {flags.job_id!r}.")


def _print_job(job: JobInfo, flags: Namespace) -> None:
    if flags.json:
        print_json(asdict(job))
        return
    print_fields(progress_fields(job) | spec_fields(job))
    print()
    total = max(sum(job.weights.values()), 1)
    print_table(
        ["DATASET", "WEIGHT", "SHARE", "SAMPLES", "SHUFFLE"],
        (
            [each.name, each.weight, percentage(each.weight / total), each.samples, each.shuffle]
            for each in job.datasets
        ),
    )
