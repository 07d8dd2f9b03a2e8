"""Runs a script on one process or, under torchrun, on several."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.processes import clean_environment, free_port

EXAMPLES = Path(__file__).parents[2] / "examples"


def launch(server, script, *arguments, processes=1, must_succeed=True, **variables):
    command = [sys.executable]
    if processes > 1:
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = clean_environment(
        MIXFEED_SERVER=server.address, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", **variables
    )
    with subprocess.Popen(
        [*command, script, *map(str, arguments)],
        cwd=server.state_dir.parents[1],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=170)
        finally:
            with suppress(ProcessLookupError):  # on SIGTERM, torchrun ends its ranks
                os.killpg(process.pid, signal.SIGTERM)
    assert (process.returncode == 0) == must_succeed, output
    return output
