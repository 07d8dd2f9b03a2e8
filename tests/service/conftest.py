import pytest

from tests.support.data import rows, write_jsonl


@pytest.fixture
def stocked(client, data):
    """A client whose server has the datasets web and code, and the job "run" over them."""
    for name, count in [("web", 101), ("code", 37)]:
        client.add_dataset(name, write_jsonl(data / f"{name}.jsonl", rows(name, count)))
    client.create_job("run", {"web": 2, "code": 1}, global_batch_size=48, world_size=2, seed=3)
    return client
