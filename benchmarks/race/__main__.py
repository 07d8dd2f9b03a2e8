"""Starts every contender, gives each a lap in turn, and prints the medians.

Arguments are patterns: only the contenders that match one take part.
"""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.race import workloads as w
from benchmarks.race.chart import draw
from benchmarks.report import machine, spread, table
from tests.support.certificates import Authority
from tests.support.processes import Server
from tests.support.redis_server import real_redis

ROOT = Path(__file__).parents[2]
ROUNDS = 7
OURS = "mixfeed over loopback"
PYTHONS = {"ours": sys.executable, "peers": ROOT / ".venv-peers/bin/python"}
PEERS = {"torchdata": "torchdata", "Hugging Face datasets": "hugging_face", "Grain": "grain"}


@dataclass
class Contender:
    title: str
    workload: str
    module: str
    function: str
    options: dict = field(default_factory=dict)
    laps: list = field(default_factory=list)

    def start(self, folder):
        names = [self.module, self.function, self.workload, folder, json.dumps(self.options)]
        command = [PYTHONS[self.module], "-m", "benchmarks.race.runner", *names]
        variables = os.environ | {"HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "1"}
        self._process = subprocess.Popen(
            command, cwd=ROOT, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        return self._process

    def answer(self):
        return json.loads(self._process.stdout.readline())

    def run_lap(self):
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        self.laps.append(self.answer())

    def median(self, measure="rate"):
        return statistics.median(lap[measure] for lap in self.laps)


def set_up(stack, folder):
    """Return the options that reach the plain server, and the one with TLS."""
    data, authority = folder / "data", Authority(folder / "tls")
    w.write_tokens(data), w.write_tokens(data, w.WIDE_WEIGHTS), w.write_records(data)
    redis, (cert, key) = (
        stack.enter_context(real_redis(folder / "redis")),
        authority.issue("server"),
    )
    plain = stack.enter_context(Server(folder / "plain", data, redis.url))
    secure = stack.enter_context(
        Server(folder / "secure", data, redis.url, ["--tls-cert", cert, "--tls-key", key])
    )
    tokens = {"global_batch_size": w.BATCH_SIZES["T"], "seq_len": w.SEQ_LEN}
    with plain.client() as client:
        for name in (*w.WEIGHTS, *w.WIDE_WEIGHTS):
            client.add_dataset(name, data / f"{name}.npy")
        for name in w.WEIGHTS:
            client.add_dataset(f"{name}.jsonl", data / f"{name}.jsonl")
        client.create_job("T", w.WEIGHTS, **tokens)
        client.create_job("tls", w.WEIGHTS, **tokens)
        client.create_job("stochastic", w.WEIGHTS, schedule="stochastic", **tokens)
        client.create_job("wide", w.WIDE_WEIGHTS, **tokens)
        client.create_job(
            "J",
            {f"{n}.jsonl": x for n, x in w.WEIGHTS.items()},
            global_batch_size=w.BATCH_SIZES["J"],
        )
        for job in "TJ":
            client.export_job(job, data / f"{job}.json")
    return {"address": plain.address}, {"address": secure.address, "ca_file": str(authority.path)}


def contenders(plain, secure):
    def served(title, workload, job, options=plain):
        return Contender(title, workload, "ours", "over_the_network", {"job": job, **options})

    for workload in "TJ":
        yield served(OURS, workload, workload)
        yield Contender("mixfeed in process", workload, "ours", "exported")
        yield from (Contender(title, workload, "peers", name) for title, name in PEERS.items())
    yield Contender("Limit: bare gRPC stream", "T", "ours", "bare_grpc")
    yield Contender("Limit: NumPy gather", "T", "ours", "numpy_gather")
    yield served("mixfeed over loopback, TLS", "T", "tls", secure)
    yield served("mixfeed over loopback, stochastic", "T", "stochastic")
    yield served("mixfeed over loopback, 1,000 datasets", "T", "wide")
    for workload in ("iterators", "mix error"):
        yield Contender("DataBatcher", workload, "ours", "batcher")
        peers = PEERS if workload == "mix error" else {"torchdata": "torchdata"}
        yield from (Contender(title, workload, "peers", name) for title, name in peers.items())


def warm(folder):
    """Some hosts take back the pages of files that lie idle, whatever memory is free."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.read(2**22):
                pass


def report(racers):
    for workload in ("T", "J", "iterators"):
        if own := [each for each in racers if each.workload == workload]:
            rows = (
                [
                    each.title,
                    spread([lap["rate"] for lap in each.laps]),
                    f"{own[0].median() / each.median():.2f}",
                    f"{each.median('cpu') * 1e6:,.0f} µs",
                ]
                for each in sorted(own, key=lambda each: -each.median())
            )
            table([workload, "samples/s", f"{own[0].title}, over this", "CPU a batch"], rows)


def main(patterns):
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        data, racers, errors = Path(name, "data"), [], []
        for each in contenders(*set_up(stack, Path(name))):
            if re.search("|".join(patterns), f"{each.workload}: {each.title}"):
                stack.enter_context(each.start(data))
                if each.workload == "mix error":
                    errors.append([each.title, f"{each.answer():.2f}"])
                else:
                    each.answer()
                    racers.append(each)
        for number in range(ROUNDS):
            warm(data)
            for each in random.Random(number).sample(racers, len(racers)):
                each.run_lap()
    print(machine())
    report(racers)
    if not patterns:
        table(["100 Zipf weights", "worst mix error, in samples"], errors)
        draw(racers, ROOT / "docs/benchmarks.png")


main(sys.argv[1:])
