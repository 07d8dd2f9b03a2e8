"""Kills each PyTorch example a few steps past a checkpoint, and runs it again."""

import json
import tempfile
from pathlib import Path

import pytest

from tests.heavy.launching import EXAMPLES, launch
from tests.heavy.token_jobs import create_token_job, inputs_of

WATCHED = Path(__file__).parent / "scripts" / "watched_example.py"


@pytest.fixture
def train(server, tmp_path):
    def train(example, *arguments, processes=1, kill_at=None):
        """Return the global batches that reached the model."""
        logs = Path(tempfile.mkdtemp(dir=tmp_path))
        launch(
            server,
            WATCHED,
            "job",
            *arguments,
            processes=processes,
            must_succeed=kill_at is None,
            EXAMPLE=str(EXAMPLES / example),
            KILL_AT=str(kill_at),
            LOG_FOLDER=str(logs),
        )
        ranks = [map(json.loads, log.read_text().splitlines()) for log in sorted(logs.iterdir())]
        return [[row for share in step for row in share] for step in zip(*ranks, strict=True)]

    return train


@pytest.mark.parametrize(
    ("example", "processes_before", "processes_after"),
    [("ddp.py", 2, 2), ("distributed_checkpoint.py", 2, 4), ("stateful_dataloader.py", 1, 1)],
)
def test_a_killed_loop_resumes(client, data, train, example, processes_before, processes_after):
    create_token_job(client, data)
    command = [example, "--steps=12", "--save-every=5"]
    killed = train(*command, processes=processes_before, kill_at=8)
    resumed = train(*command, processes=processes_after)
    assert len(killed) == 8
    assert killed[:5] + resumed == inputs_of(client, range(12))
    assert client.get_job("job").cursor == 12


@pytest.mark.parametrize(
    ("devices", "accumulate", "max_steps", "end"), [(1, 1, None, 8), (2, 2, 13, 13)]
)
def test_a_killed_lightning_fit_resumes(client, data, train, devices, accumulate, max_steps, end):
    create_token_job(client, data, max_steps=max_steps)
    command = ["lightning_fit.py", "--steps=8", "--save-every=3"]
    command += [f"--devices={devices}", f"--accumulate={accumulate}"]
    killed = train(*command, kill_at=5 * accumulate)
    assert client.get_job("job").cursor <= len(killed) == 5 * accumulate
    assert killed[: 3 * accumulate] + train(*command) == inputs_of(client, range(end))
    assert client.get_job("job").cursor == end
