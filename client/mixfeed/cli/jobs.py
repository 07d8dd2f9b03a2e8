"""mixfeed job ..."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from mixfeed import checks
from mixfeed.cli.datasets import add_with_progress
from mixfeed.cli.job_file import read_job_file
from mixfeed.cli.output import Amount, print_fields, print_json, print_table
from mixfeed.cli.parsing import add_command, add_group
from mixfeed.client import Client
from mixfeed.errors import DatasetInUse, InvalidArgument, MixfeedError, NotFound, Unavailable
from mixfeed.info import JobInfo

_OPTIONS: dict[str, tuple[type, str]] = {
    "global_batch_size": (int, "samples per step, over all ranks"),
    "world_size": (int, "the default number of ranks (1)"),
    "seed": (int, "selects the shuffles (0)"),
    "schedule": (str, "exact (default) or stochastic"),
    "shuffle": (str, "auto (default), full, blocks or none"),
    "offset": (int, "the position at which step 0 starts (0)"),
    "seq_len": (int, "tokens per sample, for token datasets"),
    "overlap": (int, "extra tokens per sample; 1 gives next-token labels (0)"),
    "seal_ahead": (int, "steps that can be served while the store is down (0)"),
}


def declare(groups: Any) -> None:
    group = add_group(groups, "job", "create, list, show or delete jobs")
    create = add_command(group, "create", "create a job from flags or a TOML file", _create)
    create.add_argument("job_id", nargs="?", metavar="job", help="the job's name")
    create.add_argument("-f", "--file", metavar="JOB.toml", help="flags override what it says")
    create.add_argument(
        "--weights",
        nargs="+",
        action="extend",
        metavar="DATASET=WEIGHT",
        help="such as web=5 code=3",
    )
    for option, (kind, summary) in _OPTIONS.items():
        metavar = "N" if kind is int else "NAME"
        create.add_argument(
            f"--{option.replace('_', '-')}", type=kind, metavar=metavar, help=summary
        )
    add_command(group, "list", "list the jobs", _list)
    status = add_command(group, "status", "show a job's spec and progress", _status, ("show",))
    delete = add_command(group, "delete", "forget a job and its cursor", _delete)
    for command in (status, delete):
        command.add_argument("job_id", metavar="job")


def _create(client: Client, flags: Namespace) -> None:
    options = read_job_file(flags.file) if flags.file else {}
    given = {option: getattr(flags, option) for option in ("job_id", *_OPTIONS)}
    given["weights"] = flags.weights and _parse_weights(flags.weights)
    options |= {option: value for option, value in given.items() if value is not None}
    required = {
        "job_id": "a name",
        "weights": "--weights",
        "global_batch_size": "--global-batch-size",
    }
    for option, flag in required.items():
        if option not in options:
            raise InvalidArgument(f"The job needs {flag}, or a --file that sets {option}.")
    with _datasets_added(client, options.pop("datasets", {})):
        job = client.create_job(**options)
    _print_job(job, flags)


@contextmanager
def _datasets_added(client: Client, datasets: dict[str, dict[str, Any]]) -> Iterator[None]:
    """Add a job file's datasets, and take the new ones out again if the file proves wrong."""
    known = {each.name for each in client.list_datasets()} if datasets else set()
    added = []
    try:
        for name, options in datasets.items():
            add_with_progress(client, name, **options)
            added.append(name)
        yield
    except MixfeedError as error:
        for name in set() if isinstance(error, Unavailable) else set(added) - known:
            with suppress(DatasetInUse, NotFound):
                client.remove_dataset(name)
        raise


def _parse_weights(pairs: list[str]) -> dict[str, str]:
    weights: dict[str, str] = {}
    for pair in pairs:
        name, equals, weight = pair.rpartition("=")
        if not equals:
            raise InvalidArgument(f"--weights {checks.show(pair)} is not DATASET=WEIGHT.")
        if name in weights:
            raise InvalidArgument(f"--weights names {checks.show(name)} more than once.")
        weights[name] = weight
    return weights


def _list(client: Client, flags: Namespace) -> None:
    jobs = client.list_jobs()
    if flags.json:
        print_json([asdict(job) for job in jobs])
        return
    print_table(
        ["JOB", "CURSOR", "SEAL", "BATCH", "RANKS", "WEIGHTS"],
        (
            [
                job.job_id,
                job.cursor,
                job.seal,
                job.global_batch_size,
                job.world_size,
                checks.listed((f"{name}={weight}" for name, weight in job.weights.items()), " "),
            ]
            for job in jobs
        ),
    )


def _status(client: Client, flags: Namespace) -> None:
    _print_job(client.get_job(flags.job_id), flags)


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
    options = {option: getattr(job, option) for option in _OPTIONS} | {"seed": str(job.seed)}
    if job.seq_len is None:
        del options["overlap"]
    seal = job.seal if job.seal >= 0 else "nothing served yet"
    print_fields({"job": job.job_id, "cursor": job.cursor, "seal": seal, **options})
    print()
    total = sum(job.weights.values())
    print_table(
        ["DATASET", "WEIGHT", "SHARE", "SAMPLES", "SHUFFLE"],
        (
            [
                each.name,
                each.weight,
                Amount(f"{each.weight / total:.2%}"),
                each.samples,
                each.shuffle,
            ]
            for each in job.datasets
        ),
    )
