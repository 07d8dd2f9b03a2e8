"""One server process feeds many ranks, each a real loader with a connection of its own."""

import multiprocessing
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import mixfeed
from benchmarks.race import workloads as w
from benchmarks.report import machine, table
from tests.support.processes import Server
from tests.support.redis_server import real_redis

JOBS, SAMPLES_PER_RANK, SEQ_LEN, STEPS_PER_SECOND = 8, 4, 4096, 2
RUN_UP_SECONDS, SECONDS = 4, 16


def seconds_for(loader):
    asked = time.perf_counter()
    assert len(next(loader).tokens) == SAMPLES_PER_RANK
    return time.perf_counter() - asked


def job_process(address, job, ranks, is_paced, barrier, results):
    """A job's ranks launch at once, and then keep in step, as an all-reduce makes them."""
    clients, waits = [mixfeed.Client(address) for _ in range(ranks)], []
    loaders = [client.loader(job, rank) for rank, client in enumerate(clients)]
    barrier.wait()
    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(next, loaders))
    barrier.wait()
    measured_from = time.time() + RUN_UP_SECONDS
    time.sleep(random.Random(job).random() / STEPS_PER_SECOND)
    while (started := time.time()) < measured_from + SECONDS:
        step = list(map(seconds_for, loaders))
        waits += step if started >= measured_from else []
        time.sleep(max(started + is_paced / STEPS_PER_SECOND - time.time(), 0))
    results.put(waits)
    barrier.wait()
    for client in clients:
        client.close()


def counters(server, redis):
    """Redis counts the commands within a script too."""
    with redis.connect() as connection:
        commands = connection.info("stats")["total_commands_processed"]
    ticks = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return np.array([commands, sum(map(int, ticks)) / 100])


def run(server, redis, ranks, is_paced):
    """Return the launch's time, the heap, every wait, and Redis commands and CPU a second."""
    context = multiprocessing.get_context("spawn")
    start, results, jobs = (
        context.Barrier(JOBS + 1),
        context.Queue(),
        [f"{ranks}-{is_paced}-{n}" for n in range(JOBS)],
    )
    with server.client() as client:
        for job in jobs:
            client.create_job(
                job,
                w.WEIGHTS,
                global_batch_size=ranks * SAMPLES_PER_RANK,
                world_size=ranks,
                seq_len=SEQ_LEN,
            )
    processes = [
        context.Process(
            target=job_process, args=(server.address, job, ranks, is_paced, start, results)
        )
        for job in jobs
    ]
    for process in processes:
        process.start()
    start.wait(120)
    launched = time.time()
    start.wait(120)
    launch = time.time() - launched
    time.sleep(RUN_UP_SECONDS)
    before = counters(server, redis)
    time.sleep(SECONDS)
    memory = heap(server)
    used = counters(server, redis) - before
    waits = np.concatenate([results.get(timeout=120) for _ in jobs])
    start.wait(120)
    for process in processes:
        process.join()
    return launch, memory, waits, *(used / SECONDS)


def heap(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    kibibytes = int(re.search(r"RssAnon:\s*(\d+)", status)[1])
    return f"{kibibytes / 1024:.0f} MiB"


def measure(folder, redis, ranks):
    with Server(folder / str(ranks), folder / "data", redis.url) as server:
        with server.client() as client:
            for name in w.WEIGHTS:
                client.add_dataset(name, folder / f"data/{name}.npy")
        launch, memory, waits, commands, cores = run(server, redis, ranks, is_paced=True)
        _, most_memory, flat_out, _, most_cores = run(server, redis, ranks, is_paced=False)
        return {
            "All launch at once: every first batch": f"{launch:.2f} s",
            "Paced: rank-batches/s": f"{len(waits) / SECONDS:,.0f}",
            "Paced: time in `next()`, p99": f"{np.quantile(waits, 0.99) * 1000:.1f} ms",
            "Paced: share of time in `next()`": f"{waits.mean() * STEPS_PER_SECOND:.2%}",
            "Paced: Redis commands a step": f"{commands / JOBS / STEPS_PER_SECOND:.1f}",
            "Paced: server cores, heap": f"{cores:.2f}, {memory}",
            "Flat out: rank-batches/s": f"{len(flat_out) / SECONDS:,.0f}",
            "Flat out: time in `next()`, p99": f"{np.quantile(flat_out, 0.99) * 1000:.0f} ms",
            "Flat out: server cores, heap": f"{most_cores:.2f}, {most_memory}",
        }


def main():
    with tempfile.TemporaryDirectory() as name, real_redis(Path(name, "redis")) as redis:
        w.write_tokens(Path(name, "data"))
        few, many = (measure(Path(name), redis, ranks) for ranks in (6, 64))
    print(machine())
    table(["", "48 ranks", "512 ranks"], ([title, few[title], many[title]] for title in few))


if __name__ == "__main__":
    main()
