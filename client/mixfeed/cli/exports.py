"""mixfeed job export and import"""

import os
import re
import sys
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import xxhash

from mixfeed import checks
from mixfeed.cli.output import print_json
from mixfeed.cli.parsing import add_command
from mixfeed.client import Client
from mixfeed.errors import InvalidArgument

_MOST_NAME_BYTES = 200


def declare(group: Any) -> None:
    export = add_command(
        group, "export", "write a job and its datasets' records to a file", _export
    )
    export.add_argument("job_id", metavar="job")
    export.add_argument("file", nargs="?", help="default: JOB.json")
    export.add_argument("-o", "--output", metavar="FILE", help="the same as file")
    restore = add_command(group, "import", "restore a job from an exported file", _import)
    restore.add_argument("file")
    restore.add_argument("--name", metavar="JOB", help="default: the name in the file")
    restore.add_argument(
        "--relocate",
        action="append",
        metavar="OLD=NEW",
        help="a folder of data that has moved; repeat the flag for more",
    )


def _export(client: Client, flags: Namespace) -> None:
    paths = [path for path in (flags.file, flags.output) if path is not None]
    if len(paths) > 1:
        raise InvalidArgument("The file is named twice. Give either FILE or --output FILE.")
    path = paths[0] if paths else _file_name(checks.name("job_id", flags.job_id))
    is_piped = _is_standard_output(path)
    client.export_job(flags.job_id, path)
    if is_piped:
        return
    if flags.json:
        print_json({"exported": flags.job_id, "path": os.path.abspath(path)})
    else:
        print(f"Exported job {flags.job_id!r} to {path!r}.")


def _file_name(job_id: str) -> str:
    """No two jobs get the same name, or one's backup would replace the other's."""
    stem = re.sub(r"^[.-]|[^\w.-]", lambda odd: "%" + odd[0].encode().hex("%").upper(), job_id)
    if len(encoded := stem.encode()) > _MOST_NAME_BYTES:
        start = encoded[:_MOST_NAME_BYTES].decode(errors="ignore")
        stem = f"{start}-{xxhash.xxh3_64_hexdigest(encoded)}"
    return f"{stem}.json"


def _is_standard_output(path: str) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(sys.stdout.fileno()))
    except (OSError, ValueError):
        return False


def _import(client: Client, flags: Namespace) -> None:
    relocate: dict[str | os.PathLike[str], str | os.PathLike[str]] = {}
    for pair in flags.relocate or ():
        # A folder may have "=" in its name, as in lang=en, but NEW starts at a root.
        if not (found := re.fullmatch(r"(.+?)=((?:/|\w+://).*)", pair, re.DOTALL)):
            raise InvalidArgument(
                f"--relocate {checks.show(pair)} is not OLD=NEW with an absolute path or a URL "
                "for NEW, such as /old/data=/new/data."
            )
        if found[1] in relocate:
            raise InvalidArgument(f"--relocate names {checks.show(found[1])} more than once.")
        relocate[found[1]] = found[2]
    job = client.import_job(flags.file, flags.name, relocate=relocate)
    if flags.json:
        print_json(asdict(job))
    else:
        print(f"Imported job {job.job_id!r}, with its cursor at step {job.cursor}.")
