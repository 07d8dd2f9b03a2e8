"""The flags of `mixfeed-server`. Each can also be set as a MIXFEED_* variable; the flag wins."""

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from mixfeed import checks
from mixfeed.connection import DEFAULT_ADDRESS
from mixfeed.errors import InvalidArgument
from mixfeed_server.datasets.reading.cache import DEFAULT_CAPACITY, LEAST_CAPACITY
from mixfeed_server.rpc.address import Address

_LOG_LEVELS = ("debug", "info", "warning", "error")
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class ServerOptions:
    listen: Address
    data_roots: list[str]
    store: str  # empty for SQLite
    state_dir: Path
    cache_size: int
    insecure: bool
    log_level: str


def parse_options(arguments: Sequence[str] | None) -> ServerOptions:
    flags = _parser().parse_args(arguments)

    def setting(name: str, default: str) -> str:
        return getattr(flags, name) or os.environ.get(f"MIXFEED_{name.upper()}") or default

    state_home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    roots = flags.data_root or filter(None, re.split(r":(?!//)", setting("data_root", ".")))
    insecure = checks.choice("MIXFEED_INSECURE", setting("insecure", "0").lower(), _TRUTH)
    return ServerOptions(
        listen=Address.parse(setting("listen", DEFAULT_ADDRESS)),
        data_roots=[os.path.expanduser(root) for root in roots],
        store=setting("store", ""),
        state_dir=Path(
            os.path.expanduser(setting("state_dir", f"{state_home}/mixfeed"))
        ).absolute(),
        cache_size=_byte_count(setting("cache_size", str(DEFAULT_CAPACITY))),
        insecure=_TRUTH[insecure],
        log_level=checks.choice("--log-level", setting("log_level", "info").lower(), _LOG_LEVELS),
    )


def _byte_count(text: str) -> int:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d{1,9})?) ?(?:([kmgt])(i?))?b?", text.lower())
    if found:
        number, prefix, is_binary = found.groups("")
        unit = (1024 if is_binary else 1000) ** " kmgt".index(prefix or " ")
        if (count := int(float(number) * unit)) >= LEAST_CAPACITY:
            return count
    raise InvalidArgument(
        f"--cache-size {checks.show(text)} is not a size of 1MB or more, such as 500MB or 64GiB."
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mixfeed-server",
        description="Serve weighted mixes of datasets to trainers.",
        epilog="Each flag can also be set as a variable: --state-dir as MIXFEED_STATE_DIR, and so "
        f"on. MIXFEED_DATA_ROOT separates folders with '{os.pathsep}'.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--listen", metavar="HOST:PORT", help=f"default: {DEFAULT_ADDRESS}; port 0 picks a free one"
    )
    add(
        "--data-root",
        action="append",
        metavar="DIR",
        help="a folder, or an s3://, gs:// or az:// URL, that datasets may be read from; "
        "repeatable (default: the current folder)",
    )
    add("--store", metavar="URL", help="redis://HOST:PORT (default: SQLite in the state folder)")
    add(
        "--state-dir",
        metavar="DIR",
        help="for the cache and SQLite (default: ~/.local/state/mixfeed)",
    )
    add("--cache-size", metavar="SIZE", help="the most that the cache holds (default: 16GiB)")
    add("--insecure", action="store_const", const="1", help="allow a non-loopback --listen")
    add("--log-level", metavar="LEVEL", help=f"{', '.join(_LOG_LEVELS)} (default: info)")
    add("--version", action="version", version=f"mixfeed {version('mixfeed')}")
    return parser
