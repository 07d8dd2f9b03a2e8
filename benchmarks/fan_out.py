"""One server process feeds many ranks, each a real loader with a connection of its own."""

import multiprocessing
import re
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import mixfeed
from benchmarks.race import workloads as w
from benchmarks.report import machine, table
from tests.support.processes import Server
from tests.support.redis_server import real_redis

JOBS, SAMPLES_PER_RANK, SEQ_LEN, STEPS_PER_SECOND = 8, 4, 4096, 2
RUN_UP_SECONDS, SECONDS = 5, 12


def rank_loop(loader, started, is_paced, waits):
    """A job's ranks ask at the same moments, as they do after an all-reduce."""
    due = started
    while (now := time.time()) < started + RUN_UP_SECONDS + SECONDS:
        if is_paced:
            time.sleep(max(due - now, 0))
            due += 1 / STEPS_PER_SECOND
        asked = time.time()
        assert len(next(loader).tokens) == SAMPLES_PER_RANK
        if asked >= started + RUN_UP_SECONDS:
            waits.append(time.time() - asked)


def job_process(address, job, ranks, is_paced, start, results):
    clients, waits = [mixfeed.Client(address) for _ in range(ranks)], []
    loaders = [client.loader(job, rank) for rank, client in enumerate(clients)]
    start.wait()
    started = time.time() + int(job.rpartition("-")[2]) / JOBS / STEPS_PER_SECOND
    threads = [
        threading.Thread(target=rank_loop, args=(each, started, is_paced, waits))
        for each in loaders
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    results.put(waits)
    for client in clients:
        client.close()


def counters(server, redis):
    """Redis counts the commands within a script too."""
    with redis.connect() as connection:
        commands = connection.info("stats")["total_commands_processed"]
    ticks = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return np.array([commands, sum(map(int, ticks)) / 100])


def run(server, redis, ranks, is_paced):
    """Return every wait, and Redis commands and the server's CPU seconds per second."""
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
    time.sleep(RUN_UP_SECONDS)
    before = counters(server, redis)
    time.sleep(SECONDS)
    used = counters(server, redis) - before
    waits = np.concatenate([results.get(timeout=120) for _ in jobs])
    for process in processes:
        process.join()
    return waits, *(used / SECONDS)


def peak_memory(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    kibibytes = int(re.search(r"VmHWM:\s*(\d+)", status)[1])
    return f"{kibibytes / 1024:.0f} MiB"


def measure(folder, redis, ranks):
    with Server(folder / str(ranks), folder / "data", redis.url) as server:
        with server.client() as client:
            for name in w.WEIGHTS:
                client.add_dataset(name, folder / f"data/{name}.npy")
        waits, commands, cores = run(server, redis, ranks, is_paced=True)
        memory = peak_memory(server)
        flat_out, _, most_cores = run(server, redis, ranks, is_paced=False)
        return {
            "Paced: rank-batches/s": f"{len(waits) / SECONDS:,.0f}",
            "Paced: time in `next()`, p99": f"{np.quantile(waits, 0.99) * 1000:.1f} ms",
            "Paced: share of time in `next()`": f"{waits.mean() * STEPS_PER_SECOND:.2%}",
            "Paced: Redis commands a step": f"{commands / JOBS / STEPS_PER_SECOND:.1f}",
            "Paced: server cores, peak memory": f"{cores:.2f}, {memory}",
            "Flat out: rank-batches/s": f"{len(flat_out) / SECONDS:,.0f}",
            "Flat out: time in `next()`, p99": f"{np.quantile(flat_out, 0.99) * 1000:.0f} ms",
            "Flat out: server cores, peak memory": f"{most_cores:.2f}, {peak_memory(server)}",
        }


def main():
    with tempfile.TemporaryDirectory() as name, real_redis(Path(name, "redis")) as redis:
        w.write_tokens(Path(name, "data"))
        few, many = (measure(Path(name), redis, ranks) for ranks in (6, 64))
    print(machine())
    table(["", "48 ranks", "512 ranks"], ([title, few[title], many[title]] for title in few))


if __name__ == "__main__":
    main()
