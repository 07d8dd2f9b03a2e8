"""Throughput over loopback, and the cost of seeking. Run with `make bench` on an idle machine."""

import itertools
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.report import machine, spread, table
from tests.support.data import write_npy
from tests.support.processes import Server
from tests.support.redis_server import real_redis

WEIGHTS = {"a": 5, "b": 3, "c": 2}
SAMPLES, SEQ_LEN, BATCH_SIZE = 100_000, 2048, 64
ROUNDS, STEPS_PER_ROUND, SEEKS = 7, 5000, 200


def create_job(client, job):
    client.create_job(job, WEIGHTS, global_batch_size=BATCH_SIZE, seq_len=SEQ_LEN)


def samples_per_second(client, job):
    """A default loader on a new job, so that every step is sealed and reported as it goes."""
    create_job(client, job)
    with client.loader(job, rank=0) as loader:
        started = time.perf_counter()
        count = sum(len(batch.tokens) for batch in itertools.islice(loader, STEPS_PER_ROUND))
        return count / (time.perf_counter() - started)


def first_batch_milliseconds(client, job, step):
    """The job is new, so that nothing of it has been planned."""
    create_job(client, job)
    started = time.perf_counter()
    client.get_batch(job, rank=0, step=step)
    return (time.perf_counter() - started) * 1000


def measure(folder, data, store):
    with Server(folder, data, store) as server, server.client() as client:
        for name in WEIGHTS:
            client.add_dataset(name, data / f"{name}.npy")
        rates = [samples_per_second(client, f"rate{number}") for number in range(ROUNDS)]
        steps = [0, 10**9] * SEEKS
        random.Random(0).shuffle(steps)
        times = {0: [], 10**9: []}
        for number, step in enumerate(steps):
            times[step].append(first_batch_milliseconds(client, f"seek{number}", step))
    near, far = map(statistics.median, times.values())
    return [spread(rates), f"{near:.2f} ms", f"{far:.2f} ms", f"{far / near:.2f}"]


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(0)
        for dataset, weight in WEIGHTS.items():
            count = SAMPLES * weight // sum(WEIGHTS.values()) * SEQ_LEN
            write_npy(folder / f"data/{dataset}.npy", rng.integers(50_000, size=count, dtype="u2"))
        rows = [["SQLite", *measure(folder / "sqlite", folder / "data", None)]]
        with real_redis(folder / "redis") as redis:
            rows += [["Redis", *measure(folder / "server", folder / "data", redis.url)]]
    print(machine())
    table(["store", "samples/s", "step 0", "step 10^9", "ratio"], rows)


if __name__ == "__main__":
    main()
