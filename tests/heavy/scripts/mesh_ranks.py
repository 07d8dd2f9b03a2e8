"""On four processes: reads a job for each way of finding the rank, and saves what came."""

import json
from pathlib import Path

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import mixfeed
from mixfeed.torch import TorchLoader

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
ways = {
    "world": {},
    "group": {"group": mesh.get_group("dp")},
    "mesh": {"group": mesh, "mesh_dim": "dp"},
    "submesh": {"group": mesh["dp"]},
    "inner": {"group": mesh, "mesh_dim": "tp"},
    "both": {"group": mesh, "mesh_dim": ("dp", "tp")},
}
seen = {}
with mixfeed.Client() as client:
    for job_id, options in ways.items():
        with TorchLoader(client, job_id, start_step=0, **options) as loader:
            batches = []
            for batch in loader:
                batches.append(batch["input_ids"].tolist())
                dist.barrier()
            seen[job_id] = [loader.rank, loader.world_size, batches]
    try:
        TorchLoader(client, "mesh", group=mesh)
    except mixfeed.InvalidArgument as error:
        seen["error"] = str(error)
Path(f"seen-{dist.get_rank()}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
