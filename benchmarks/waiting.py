"""How long a trainer waits for data, what it holds in memory, and how promptly it ends.

Run with `make bench` on an idle machine.
"""

import ctypes
import multiprocessing
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import mixfeed
from benchmarks.report import machine, table
from tests.support.data import write_jsonl, write_npy
from tests.support.processes import Server

SAMPLES, SEQ_LEN, RECORD_BYTES, BATCH_SIZE = 20_000, 2048, 2048, 64
COMPUTE_SECONDS, STEPS = 0.05, 140
SLOW_SECONDS, SLOW_STEPS = 0.01, (100, 1000)
COLLATES = {"tokens": mixfeed.Batch.arrays, "records": mixfeed.Batch.records}

# It never closes its loader or its client, which leaves the most to the interpreter's exit.
ENDING_TRAINER = """
import atexit, signal, sys, threading, time

signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit "ignore"
# Registered first, so that it runs last.
atexit.register(lambda: print(threading.active_count() - 1))
import mixfeed

loader = mixfeed.Client(sys.argv[1]).loader(sys.argv[2], 0, collate=mixfeed.Batch.arrays)
for _ in range(20):
    next(loader)
print("running", flush=True)
if input() == "train":
    for batch in loader:
        time.sleep(0.05)
"""


def python_loop(seconds):
    """Holds the GIL, but hands it over at the switch interval."""
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        pass


def c_call(seconds):
    """Holds the GIL throughout, so that the loader's threads can only run between steps."""
    ctypes.PyDLL(None).usleep(round(seconds * 1e6))


COMPUTES = {"sleep": time.sleep, "Python loop": python_loop, "C call with the GIL": c_call}


def new_job(client, kind):
    """A new job, so that every step is sealed and reported as it goes."""
    job = f"job{len(client.list_jobs())}"
    options = {"seq_len": SEQ_LEN, "overlap": 1} if kind == "tokens" else {}
    client.create_job(job, {kind: 1}, global_batch_size=BATCH_SIZE, **options)
    return job


def waiting(client, kind, compute):
    """By the trainer's clock, all time outside its compute is waiting."""
    job = new_job(client, kind)
    opened = time.perf_counter()
    with client.loader(job, rank=0, collate=COLLATES[kind]) as loader:
        next(loader)
        started, waited_at_first, computing = time.perf_counter(), loader.seconds_waited, 0
        for _ in range(STEPS):
            before = time.perf_counter()
            compute(COMPUTE_SECONDS)
            computing += time.perf_counter() - before
            next(loader)
        elapsed, waited = time.perf_counter() - started, loader.seconds_waited - waited_at_first
    first = f"{(started - opened) * 1000:.0f} ms"
    return [first, f"{waited / elapsed:.2%}", f"{1 - computing / elapsed:.2%}"]


def peak_mebibytes():
    # Not getrusage, whose peak starts at that of the parent.
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def slow_trainer(address, job, steps):
    with mixfeed.Client(address) as client:
        before = peak_mebibytes()
        with client.loader(job, rank=0, collate=COLLATES["tokens"]) as loader:
            for _ in range(steps):
                next(loader)
                time.sleep(SLOW_SECONDS)
    return [f"{before:.0f} MiB", f"{peak_mebibytes():.0f} MiB"]


def memory(server, client, steps):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(slow_trainer, server.address, new_job(client, "tokens"), steps).result()


def ending(server, client, by_ctrl_c, is_server_down):
    command = [sys.executable, "-c", ENDING_TRAINER, server.address, new_job(client, "tokens")]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as trainer:
        assert trainer.stdout.readline() == "running\n", trainer.stderr.read()
        if is_server_down:
            server.kill()
        print("train" if by_ctrl_c else "end", file=trainer.stdin, flush=True)
        if by_ctrl_c:
            time.sleep(1)
            trainer.send_signal(signal.SIGINT)
        started = time.perf_counter()
        threads, errors = trainer.communicate()
        seconds = time.perf_counter() - started
    assert trainer.returncode == (-signal.SIGINT if by_ctrl_c else 0), errors
    if is_server_down:
        server.start()
    return [f"{seconds * 1000:,.0f} ms", int(threads)]


def measure(server, client):
    table(
        ["batches", "compute", "first batch", "then `seconds_waited`", "by the trainer's clock"],
        (
            [kind, name, *waiting(client, kind, compute)]
            for kind in COLLATES
            for name, compute in COMPUTES.items()
        ),
    )
    table(
        ["steps of a slow trainer", "peak memory before the loader", "after"],
        ([f"{steps:,}", *memory(server, client, steps)] for steps in SLOW_STEPS),
    )
    table(
        ["ended by", "server", "time to end", "Python threads left"],
        (
            [cause, state, *ending(server, client, cause == "Ctrl-C", state == "down")]
            for cause in ("Ctrl-C", "interpreter exit")
            for state in ("up", "down")
        ),
    )


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(0)
        tokens = rng.integers(50_000, size=SAMPLES * SEQ_LEN, dtype="u2")
        records = ({"id": n, "text": rng.bytes(RECORD_BYTES // 2).hex()} for n in range(SAMPLES))
        files = {
            "tokens": write_npy(folder / "data/tokens.npy", tokens),
            "records": write_jsonl(folder / "data/records.jsonl", records),
        }
        with Server(folder / "server", folder / "data") as server, server.client() as client:
            for kind, path in files.items():
                client.add_dataset(kind, path)
            print(machine())
            measure(server, client)


if __name__ == "__main__":
    main()
