"""mixfeed's contenders, and the two limits."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

import mixfeed
from benchmarks.race import workloads as w
from mixfeed.memory import reuse_large_buffers
from mixfeed_server import DataBatcher, DataRegistry, ExportedJob

BARE_BATCHES_PER_MESSAGE = 4


def decoded(workload, batches):
    if workload == "T":
        return (batch.tokens for batch in batches)
    return ([record["text"] for record in batch.records()] for batch in batches)


def over_the_network(workload, folder, job, **options):
    with mixfeed.Client(**options) as client:
        yield from decoded(workload, client.loader(job))


def exported(workload, folder):
    with ExportedJob(folder / f"{workload}.json") as job:
        yield from decoded(workload, job.batches(0))


def batcher(workload, folder):
    if workload == "mix error":
        names = [str(number) for number in range(len(w.ZIPF_WEIGHTS))]
        registry = DataRegistry({name: [int(name)] for name in names})
        return w.worst_mix_error(
            next(DataBatcher(registry, names, w.ZIPF_WEIGHTS, w.ZIPF_POSITIONS))
        )
    registry = DataRegistry({name: range(10**6) for name in w.WEIGHTS})
    return DataBatcher(registry, w.WEIGHTS, batch_size=w.BATCH_SIZES["T"])


def numpy_gather(workload, folder):
    """No mixing and no shuffle to work out: only random rows, copied once."""
    reuse_large_buffers()
    rng, size = np.random.default_rng(0), w.BATCH_SIZES["T"]
    files = [w.token_rows(folder, name) for name in w.WEIGHTS]
    edges = np.rint(np.cumsum([0, *w.shares().values()]) * size).astype(int).tolist()
    while True:
        picks = [
            rng.integers(len(rows), size=(1000, b - a))
            for rows, a, b in zip(files, edges, edges[1:], strict=False)
        ]
        for step in range(1000):
            batch = np.empty((size, w.SEQ_LEN), np.uint16)
            for rows, chosen, start, stop in zip(files, picks, edges, edges[1:], strict=False):
                rows.take(chosen[step], axis=0, out=batch[start:stop], mode="clip")
            yield batch


def bare_grpc(workload, folder):
    """Ready-made bytes, as fast as gRPC's Python library moves them between two processes."""
    reuse_large_buffers()
    command = [sys.executable, "-m", "benchmarks.race.ours"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        port = int(server.stdout.readline())
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            for message in channel.unary_stream("/bare/Stream")(b""):
                yield from np.frombuffer(message, np.uint16).reshape(
                    -1, w.BATCH_SIZES["T"], w.SEQ_LEN
                )


def serve_bare():
    reuse_large_buffers()
    message = np.random.default_rng(0).bytes(
        BARE_BATCHES_PER_MESSAGE * w.BATCH_SIZES["T"] * w.SEQ_LEN * 2
    )
    handler = grpc.unary_stream_rpc_method_handler(lambda *_: itertools.repeat(message))
    handlers = grpc.method_handlers_generic_handler("bare", {"Stream": handler})
    server = grpc.server(ThreadPoolExecutor(1), [handlers])
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    server.start()
    sys.stdin.read()
    server.stop(0)


if __name__ == "__main__":
    serve_bare()
