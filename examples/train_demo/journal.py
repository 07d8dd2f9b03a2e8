"""The line that each rank prints for each step, and how the lines of two runs are compared."""

import hashlib
import json
import os
import sys
from typing import NamedTuple


class Entry(NamedTuple):
    step: int
    rank: int
    pid: int
    loss: str  # in hexadecimal, which keeps every bit
    samples: list[str]  # a hash of each sample's tensors


def log_step(step, rank, loss, batch):
    samples = [
        hashlib.blake2b(b"".join(row.numpy().tobytes() for row in rows), digest_size=8).hexdigest()
        for rows in zip(*batch.values(), strict=True)
    ]
    line = json.dumps(Entry(step, rank, os.getpid(), loss.hex(), samples)) + "\n"
    os.write(sys.stdout.fileno(), line.encode())  # one write, since the ranks share a pipe


def read_entry(line):
    return Entry(*json.loads(line))


def steps_with_other_losses(unbroken, entries):
    """Return the steps at which some rank's loss is missing, or ever differs in any bit."""
    wanted, got = (
        {(each.step, each.rank, each.loss) for each in run} for run in (unbroken, entries)
    )
    return sorted({step for step, _, _ in wanted ^ got})


def global_batches(entries):
    """Return each step's samples, joined in rank order."""
    batches = {}
    for entry in sorted(entries):
        batches.setdefault(entry.step, []).extend(entry.samples)
    return batches
