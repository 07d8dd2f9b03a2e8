"""Runs one contender in its own process, for a lap at each line of its input."""

import importlib
import json
import sys
import time
from pathlib import Path

from benchmarks.race.workloads import check_batch

RUN_UP_SECONDS, LAP_SECONDS = 0.5, 1.0


def run_for(batches, seconds):
    started, cpu_started, samples, count = time.perf_counter(), time.process_time(), 0, 0
    while (elapsed := time.perf_counter() - started) < seconds:
        samples, count = samples + len(next(batches)), count + 1
    return {"rate": samples / elapsed, "cpu": (time.process_time() - cpu_started) / count}


def main(module, function, workload, folder, options):
    make = getattr(importlib.import_module(f"benchmarks.race.{module}"), function)
    made = make(workload, Path(folder), **json.loads(options))
    if workload == "mix error":
        return print(json.dumps(made))
    batches = iter(made)
    if workload != "iterators":
        check_batch(workload, next(batches))
    run_for(batches, LAP_SECONDS)  # fills caches and page tables
    print("{}", flush=True)
    for _ in sys.stdin:
        run_for(batches, RUN_UP_SECONDS)  # empties what was prefetched while others ran
        print(json.dumps(run_for(batches, LAP_SECONDS)), flush=True)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
