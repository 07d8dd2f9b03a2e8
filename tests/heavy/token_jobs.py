"""Small token jobs in which no two samples are equal."""

import numpy as np

from tests.support.data import write_npy


def create_token_job(client, data, job_id="job", **options):
    if not (data / "tokens.npy").exists():
        write_npy(data / "tokens.npy", np.arange(1024, dtype="uint16"))
    client.add_dataset("tokens", data / "tokens.npy")
    client.create_job(job_id, {"tokens": 1}, global_batch_size=4, seq_len=4, overlap=1, **options)


def inputs_of(client, steps, job_id="job", rank=0, world_size=1):
    batches = (client.get_batch(job_id, rank, step, world_size=world_size) for step in steps)
    return [batch.tokens[:, :-1].tolist() for batch in batches]
