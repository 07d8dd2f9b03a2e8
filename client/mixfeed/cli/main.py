"""Parses the command line, and turns errors into one line and an exit status."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from mixfeed.cli import batches, datasets, exports, history, jobs, plans, status, steering
from mixfeed.cli.output import printable
from mixfeed.cli.parsing import (
    CREDENTIAL_FILES,
    DEFAULT_TIMEOUT,
    Parser,
    add_common_flags,
    add_group,
)
from mixfeed.client import Client
from mixfeed.errors import MixfeedError


def main(arguments: Sequence[str] | None = None) -> int:
    defaults = argparse.Namespace(server=None, timeout=DEFAULT_TIMEOUT, json=False)
    flags = _parser().parse_args(arguments, defaults)
    logging.basicConfig(format="mixfeed: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        credentials = {
            option: getattr(flags, option, None) for option in ("tls", *CREDENTIAL_FILES)
        }
        with Client(flags.server, timeout=flags.timeout, **credentials) as client:
            flags.handler(client, flags)
        sys.stdout.flush()
    except MixfeedError as error:
        print(f"mixfeed: error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `mixfeed ... | head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="mixfeed",
        description="Manage a mixfeed server's datasets and jobs.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"mixfeed {version('mixfeed')}")
    add_common_flags(parser)
    groups = parser.add_subparsers(required=True, metavar="COMMAND")
    datasets.declare(groups)
    job_commands = add_group(groups, "job", "create, watch, plan, steer or move jobs")
    for module in (jobs, status, plans, steering, history, exports):
        module.declare(job_commands)
    batches.declare(groups)
    return parser
