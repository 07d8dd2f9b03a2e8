"""What the subcommands share when they declare themselves."""

import argparse
from collections.abc import Callable
from typing import Any

from mixfeed.client import Client
from mixfeed.connection import DEFAULT_ADDRESS

Handler = Callable[[Client, argparse.Namespace], None]

DEFAULT_TIMEOUT = 10  # a person is waiting, where a trainer would sit out a restart


def add_common_flags(parser: argparse.ArgumentParser) -> None:
    """These go before or after the subcommand, so none may overwrite another with a default."""
    flags = parser.add_argument_group("common flags", argument_default=argparse.SUPPRESS)
    flags.add_argument(
        "--server", metavar="HOST:PORT", help=f"default: $MIXFEED_SERVER or {DEFAULT_ADDRESS}"
    )
    flags.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"how long to wait for the server (default: {DEFAULT_TIMEOUT})",
    )
    flags.add_argument("--json", action="store_true", help="print JSON instead of tables")


def add_group(groups: Any, name: str, summary: str) -> Any:
    parser = groups.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    add_common_flags(parser)
    return parser.add_subparsers(required=True, metavar="ACTION")


def add_command(
    group: Any, name: str, summary: str, handler: Handler, aliases: tuple[str, ...] = ()
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = group.add_parser(
        name, aliases=aliases, help=summary, description=summary, allow_abbrev=False
    )
    parser.set_defaults(handler=handler)
    add_common_flags(parser)
    return parser
