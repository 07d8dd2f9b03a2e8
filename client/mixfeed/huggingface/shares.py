"""Finds a process's share of each step, and cuts it for gradient accumulation."""

from typing import Any

from mixfeed import checks
from mixfeed.batch import Batch
from mixfeed.client import Client
from mixfeed.errors import InvalidArgument
from mixfeed.loader import Loader


def open_share(client: Client, job_id: str, accelerator: Any, tensor_peers: int) -> Loader[Batch]:
    """Start at step 0: a model that was not loaded from a checkpoint has seen nothing."""
    if not isinstance(client, Client):
        raise InvalidArgument(f"client={checks.show(client)} is not a mixfeed.Client.")
    config = accelerator.parallelism_config
    if config and config.sp_size > 1:
        raise InvalidArgument(
            f"sp_size={config.sp_size} is not supported: DeepSpeed's sequence parallelism deals "
            "the batches out again. Use cp_size instead."
        )
    # Accelerate numbers the processes so that those with the same data are neighbours.
    peers = tensor_peers * (config.cp_size if config else 1)
    rank, place_among_peers = divmod(accelerator.process_index, peers)
    return client.loader(
        job_id,
        rank,
        world_size=accelerator.num_processes // peers,
        start_step=0,
        auto_commit=place_among_peers == 0,
    )


def micro_batches(batch: Batch, count: int) -> list[Batch]:
    """They must be equal, since a loss that is averaged over them weighs each the same."""
    if len(batch) % count:
        raise InvalidArgument(
            f"{describe(batch)}, which gradient_accumulation_steps={count} does not divide. "
            f"Use a divisor of {len(batch)}."
        )
    return batch.split(len(batch) // count)


def describe(batch: Batch) -> str:
    return (
        f"Step {batch.step} has a global batch size of {len(batch) * batch.world_size}, "
        f"so {len(batch)} samples for each of {batch.world_size} rank(s)"
    )
