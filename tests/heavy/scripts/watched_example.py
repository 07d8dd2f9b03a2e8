"""Runs $EXAMPLE, logs the samples that reach its model, and dies at the batch $KILL_AT."""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

batch_numbers = itertools.count()


def watch(module, inputs):
    if not isinstance(module, torch.nn.Embedding):
        return
    if str(next(batch_numbers)) == os.environ["KILL_AT"]:
        if dist.is_initialized():
            dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    rank = dist.get_rank() if dist.is_initialized() else 0
    with Path(os.environ["LOG_FOLDER"], str(rank)).open("a") as log:
        print(json.dumps(inputs[0].tolist()), file=log)


torch.nn.modules.module.register_module_forward_pre_hook(watch)
example = Path(os.environ["EXAMPLE"])
sys.path.insert(0, str(example.parent))
# Not runpy, which changes sys.argv[0]: Lightning starts that again for its other ranks.
exec(compile(example.read_text(), example, "exec"), {"__name__": "__main__"})
