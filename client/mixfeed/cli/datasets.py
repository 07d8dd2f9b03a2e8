"""mixfeed dataset ..."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from mixfeed.cli.job_file import DATASET_OPTIONS
from mixfeed.cli.output import byte_amount, print_fields, print_json, print_table, printable
from mixfeed.cli.parsing import add_command, add_group
from mixfeed.client import Client
from mixfeed.errors import DatasetInUse, MixfeedError, NotFound, Unavailable
from mixfeed.info import DatasetInfo

_MOST_FILES_SHOWN = 20


def declare(groups: Any) -> None:
    group = add_group(groups, "dataset", "add, list, show or remove datasets")
    add = add_command(group, "add", "register files on the server as a dataset", _add)
    add.add_argument("name")
    add.add_argument("paths", nargs="+", metavar="path", help="a file, a folder or a quoted glob")
    add.add_argument("--format", help="only needed where contents and names do not tell")
    add.add_argument("--dtype", help="the integer type of tokens, where the files do not state it")
    add.add_argument("--field", help="make tokens of this field: a list of integers, or text")
    add.add_argument("--fields", nargs="+", metavar="FIELD", help="keep only these of each record")
    add.add_argument("--tokenizer", help="a Hugging Face name or a tokenizer.json")
    add.add_argument(
        "--end-of-document",
        type=lambda text: int(text) if text.isdecimal() else text,
        metavar="TOKEN",
        help="the token, or its id, after each document (default: the tokenizer's usual one)",
    )
    add.add_argument("--delimiter", help="for CSV, where it cannot be detected")
    add.add_argument("--skip-bad-rows", action="store_true", help="leave out and count broken rows")
    add_command(group, "list", "list the datasets", _list)
    add_command(group, "show", "show a dataset and its files", _show).add_argument("name")
    add_command(group, "remove", "forget a dataset; its files stay", _remove).add_argument("name")


@contextmanager
def datasets_added(client: Client, datasets: dict[str, dict[str, Any]]) -> Iterator[list[str]]:
    """Add a job file's datasets and yield the new ones, which go again if the file proves wrong."""
    known = {each.name for each in client.list_datasets()} if datasets else set()
    new = []
    try:
        for name, options in datasets.items():
            _add_with_progress(client, name, **options)
            if name not in known:
                new.append(name)
        yield new
    except MixfeedError as error:
        for name in [] if isinstance(error, Unavailable) else new:
            with suppress(DatasetInUse, NotFound):
                client.remove_dataset(name)
        raise


def _add_with_progress(client: Client, name: str, /, **options: Any) -> DatasetInfo:
    # With disable=None, the bar is drawn only on a terminal.
    with tqdm(desc=name, unit="B", unit_scale=True, delay=0.1, leave=False, disable=None) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        return client.add_dataset(name, progress=progress, **options)


def _add(client: Client, flags: Namespace) -> None:
    options = {option: getattr(flags, option) for option in DATASET_OPTIONS}
    dataset = _add_with_progress(client, flags.name, **options)
    if flags.json:
        print_json(asdict(dataset))
    else:
        _print_list([dataset])


def _list(client: Client, flags: Namespace) -> None:
    datasets = client.list_datasets()
    if flags.json:
        print_json([{k: v for k, v in asdict(each).items() if k != "files"} for each in datasets])
    else:
        _print_list(datasets)


def _show(client: Client, flags: Namespace) -> None:
    dataset = client.get_dataset(flags.name)
    if flags.json:
        print_json(asdict(dataset))
        return
    print_fields(
        {
            "dataset": dataset.name,
            dataset.kind: dataset.size,
            "dtype": dataset.dtype,
            "skipped rows": dataset.skipped_rows or None,
            "files": dataset.file_count,
            "bytes": byte_amount(dataset.byte_count),
            "fingerprint": dataset.fingerprint,
        }
    )
    print()
    shown = dataset.files[:_MOST_FILES_SHOWN]
    print_table(
        ["FORMAT", dataset.kind.upper(), "BYTES", "PATH"],
        ([file.format, file.size, byte_amount(file.byte_count), file.path] for file in shown),
    )
    if rest := dataset.file_count - len(shown):
        print(f"and {rest:,} more files, which --json lists")
    for file in [file for file in dataset.files if file.skipped_rows][:_MOST_FILES_SHOWN]:
        print(printable(f"{file.path}: skipped {file.skipped_rows:,}; {file.first_skipped}"))


def _remove(client: Client, flags: Namespace) -> None:
    client.remove_dataset(flags.name)
    if flags.json:
        print_json({"removed": flags.name})
    else:
        print(f"Removed dataset {flags.name!r}.")


def _print_list(datasets: list[DatasetInfo]) -> None:
    print_table(
        ["DATASET", "SIZE", "KIND", "FORMAT", "FILES", "BYTES", "FINGERPRINT"],
        (
            [
                each.name,
                each.size,
                f"{each.dtype} tokens" if each.dtype else each.kind,
                ", ".join(each.formats),
                each.file_count,
                byte_amount(each.byte_count),
                each.fingerprint[:12],
            ]
            for each in datasets
        ),
    )
