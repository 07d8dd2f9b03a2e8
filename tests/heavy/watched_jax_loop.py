"""Runs examples/jax_loop.py as it is, prints what its loop is handed, and kills it at a step."""

import json
import os
import runpy
import signal
import sys

import jax

import mixfeed

coordinator, rank, processes, kill_at, *sys.argv = sys.argv[1:]
unwatched_next = mixfeed.Loader.__next__


def watched_next(loader):
    step = loader.step
    if step == int(kill_at):
        os.kill(os.getpid(), signal.SIGKILL)
    batch = unwatched_next(loader)
    samples = zip(batch["input_ids"].tolist(), batch["seeds"].tolist(), strict=True)
    print("took", step, json.dumps(list(samples)), flush=True)
    return batch


mixfeed.Loader.__next__ = watched_next
if int(processes) > 1:
    jax.distributed.initialize(
        coordinator,
        int(processes),
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )
runpy.run_path(sys.argv[0], run_name="__main__")
