"""Checks, counts and fingerprints files for registration."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mixfeed_server.datasets import formats, line_index
from mixfeed_server.datasets.cache import Cache
from mixfeed_server.datasets.description import File, Options
from mixfeed_server.datasets.roots import DataRoots
from mixfeed_server.datasets.source import Source

Progress = Callable[[int, int], None]
"""Is told the bytes done and the bytes in all, and may raise to end the registration."""

# File times come from a coarse clock, so a write in the same tick would leave the stamp as it is.
_CLOCK_TICK_SECONDS = 0.02


def scan_files(
    roots: DataRoots,
    cache: Cache,
    paths: Sequence[str],
    options: Options,
    scanned: Mapping[str, File],
    progress: Progress,
) -> tuple[File, ...]:
    """Describe each file. One in `scanned` that has not been touched since is not read again."""
    stamps = {}
    for path in paths:
        with Source.open(roots, path) as source:
            stamps[path] = source.stamp
    total, done = sum(stamp.byte_count for stamp in stamps.values()), 0
    files = []
    for path, stamp in stamps.items():
        file = scanned.get(path)
        if file is None or file.stamp != stamp:
            with Source.open(
                roots, path, _meter(progress, done, stamp.byte_count, total)
            ) as source:
                file = _scan(source, cache, options)
        files.append(file)
        done += stamp.byte_count
        progress(done, total)
    return tuple(files)


def _meter(progress: Progress, before: int, size: int, total: int) -> Callable[[int], None]:
    done = 0

    def on_read(count: int) -> None:
        nonlocal done
        done = min(done + count, size)
        progress(before + done, total)

    return on_read


def _scan(source: Source, cache: Cache, options: Options) -> File:
    age = time.time() - source.stamp.ctime_ns / 1e9
    time.sleep(min(max(_CLOCK_TICK_SECONDS - age, 0), _CLOCK_TICK_SECONDS))
    name = formats.recognise(source, options)
    contents: dict[str, Any]
    if name == "jsonl":
        digest = replace(source, on_read=lambda _: source.on_read(0)).digest()
        contents = {"size": line_index.build(source, cache, digest), "digest": digest}
    else:
        contents = formats.token_layout(name, source, options)._asdict()
        contents["digest"] = source.digest()
    if not source.is_unchanged():
        raise source.error("changed while it was read. Add it again when it is complete.")
    return File(path=source.path, stamp=source.stamp, format=name, **contents)
