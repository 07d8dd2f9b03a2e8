"""One rank's process: it trains in step with the others, and rank 0 saves checkpoints."""

import json
import logging
import time

import mixfeed
from tests.robustness.corpus import samples_of
from tests.robustness.history import Ended, Failed, Seen, record

PREFETCH = 1  # more would hide short faults
STEP_SECONDS = 0.08
PATIENCE_SECONDS = 120
_CHECKPOINT_EVERY = 5


def train(launch, rank, state, *, addresses, journal, checkpoint_path, barrier, progress):
    """`progress[rank]` tells the harness how many steps this rank has had."""
    logging.getLogger("mixfeed").setLevel(logging.ERROR)
    job, run, world_size, trained = launch.job, launch.run, launch.world_size, launch.step
    try:
        with (
            mixfeed.Client(addresses, timeout=PATIENCE_SECONDS) as client,
            client.loader(job, rank, world_size=world_size, prefetch=PREFETCH) as loader,
        ):
            loader.load_state_dict(state)
            for batch in loader:
                samples = samples_of(batch)
                record(journal, Seen(job, run, batch.step, rank, world_size, batch.digest, samples))
                progress[rank] = trained = trained + 1
                time.sleep(STEP_SECONDS)
                barrier.wait()  # stands for the all-reduce
                if rank == 0 and trained % _CHECKPOINT_EVERY == 0:
                    save_checkpoint(checkpoint_path, trained, loader)
                    loader.commit()
            record(journal, Ended(job, run, rank, loader.step))
    except Exception as error:
        record(journal, Failed(f"{job}, rank {rank} of run {run}", repr(error)))
        raise


def save_checkpoint(path, trained, loader):
    # The count is the model's own, so that the checker need not trust the loader's.
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({"trained": trained, "loader": loader.state_dict()}))
    draft.replace(path)
