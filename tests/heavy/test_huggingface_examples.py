import json
from pathlib import Path

import numpy as np
import pytest

from tests.heavy.launching import EXAMPLES, launch
from tests.support.data import write_npy

WATCHER = Path(__file__).parent / "scripts" / "watched_huggingface.py"
STEPS = 13


@pytest.mark.timeout(600)
@pytest.mark.parametrize("example", ["huggingface_trainer.py", "huggingface_accelerate.py"])
def test_killed_runs_resume_by_seeking_on_any_number_of_processes(
    server, client, data, tmp_path, example
):
    client.add_dataset("text", write_npy(data / "text.npy", np.arange(1000, dtype="uint16")))
    client.create_job("run", {"text": 1}, global_batch_size=6, seq_len=8, overlap=1)

    def run(folder, first_step, *, processes, accumulate, dies_after=-1):
        logs = tmp_path / f"log-{folder}-{first_step}"
        arguments = [logs, dies_after, EXAMPLES / example, "run", tmp_path / folder]
        arguments += [f"--steps={STEPS}", f"--accumulate={accumulate}", "--vocabulary=1000"]
        output = launch(
            server, WATCHER, *arguments, processes=processes, must_succeed=dies_after < 0
        )
        assert len(list(logs.iterdir())) == processes, output
        ranks = [json.loads(path.read_text()) for path in sorted(logs.iterdir())]
        for rank in ranks:  # nothing was fetched only to be thrown away
            assert len(rank["received"]) >= len(rank["steps"])
            assert rank["received"] == list(range(first_step, first_step + len(rank["received"])))
            assert rank["weights"] == ranks[0]["weights"]
        shares = zip(*(rank["steps"] for rank in ranks), strict=True)
        steps = [[row for share in step for row in share] for step in shares]
        assert client.get_job("run").cursor <= first_step + len(steps)
        return steps, ranks[0]["weights"]

    unbroken, weights = run("unbroken", 0, processes=1, accumulate=2)
    batches = [client.get_batch("run", 0, step) for step in range(STEPS)]
    assert unbroken == [batch.tokens[:, :8].tolist() for batch in batches]
    assert client.get_job("run").cursor == STEPS

    # The examples save every four steps. This run starts at 0, although the cursor is at the end.
    first, _ = run("broken", 0, processes=2, accumulate=1, dies_after=7)
    second, _ = run("broken", 4, processes=2, accumulate=1, dies_after=10)
    third, resumed_weights = run("broken", 8, processes=1, accumulate=3)
    assert (first, second, third) == (unbroken[:7], unbroken[4:10], unbroken[8:])
    assert resumed_weights == pytest.approx(weights, rel=1e-3)
    assert client.get_job("run").cursor == STEPS
