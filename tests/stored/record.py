"""Prints a new stored example: `python -m tests.stored.record > tests/stored/version_N.json`."""

import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from tests.stored.files import write_files
from tests.support.processes import Server

DATASETS = {
    "web": {"paths": "/DATA/web"},
    "table": {"paths": "/DATA/table"},
    "megatron": {"paths": "/DATA/megatron"},
    "text": {"paths": "/DATA/text.txt", "tokenizer": "/DATA/tokenizer.json", "end_of_document": 0},
}
STEERED = {
    "weights": {"web": 1},
    "global_batch_size": 2,
    "on_exhausted": {"web": "drop", "table": "stop"},
    "max_epochs": {"web": 2},
    "last_batch": "pad",
    "stages": [{"at_step": 1, "global_batch_size": 6, "ramp_steps": 4, "note": "warm up"}],
}
SPECS = {
    "records": {
        "weights": {"web": 0.7, "table": 0.3},
        "global_batch_size": 40,
        "seed": 1,
        "shuffle": "blocks",
    },
    "tokens": {
        "weights": {"megatron": 2, "text": 1},
        "global_batch_size": 6,
        "seq_len": 4,
        "overlap": 1,
        "schedule": "stochastic",
        "offset": 7,
    },
    "steered": STEERED,
    "fork": STEERED,
}


def make_jobs(client):
    for job_id in ("records", "tokens", "steered"):
        client.create_job(job_id, **SPECS[job_id])
    client.edit_job("steered", 2, weights={"web": 3, "table": 2}, ramp_steps=12)
    client.edit_job("steered", 9, weights={"table": 1})
    client.withdraw_edit("steered", 9)
    client.fork_job("steered", "fork", 1, skip_steps=4, max_steps=99)


def train(client, job_id):
    with client.loader(job_id, 0, prefetch=0) as loader:
        for _ in range(3):
            next(loader)
        loader.commit()
    steps = range(loader.step, client.get_job(job_id).end_step or 6)
    digests = [client.get_batch(job_id, 0, step, peek=True).digest for step in steps]
    return {"spec": SPECS[job_id], "state": loader.state_dict(), "digests": digests}


def record(folder):
    write_files(data := folder / "data")
    with Server(folder, data, flags=["--cache-size", "1MB"]) as server, server.client() as client:
        for name, options in json.loads(json.dumps(DATASETS).replace("/DATA", str(data))).items():
            client.add_dataset(name, **options)
        make_jobs(client)
        jobs = {job_id: train(client, job_id) for job_id in SPECS}
        client.export_job("fork", folder / "export")
    store = {}
    with closing(sqlite3.connect(server.state_dir / "mixfeed.sqlite")) as database:
        for space, key, value in database.execute("SELECT * FROM entries ORDER BY space, key"):
            store.setdefault(space, {})[key] = json.loads(
                bytes(value).replace(bytes(data), b"/DATA")
            )
    export = {"file": json.loads((folder / "export").read_text()), "data_folder": str(data)}
    return {"datasets": DATASETS, "jobs": jobs, "store": store, "export": export}


def text(value, depth):
    """One stored value to a line."""
    if depth == 3 or not isinstance(value, dict):
        return json.dumps(value)
    lines = (f"{'  ' * (depth + 1)}{json.dumps(k)}: {text(v, depth + 1)}" for k, v in value.items())
    return "{\n" + ",\n".join(lines) + "\n" + "  " * depth + "}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="example-") as name:
        print(text(record(Path(name)), 0))
