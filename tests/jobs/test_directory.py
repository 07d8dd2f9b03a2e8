"""Several servers' caches over one store."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from mixfeed import Batch, DatasetInUse, InvalidArgument, NotFound, UnreadableState
from mixfeed_server.jobs import directory, marks
from mixfeed_server.jobs.directory import Directory
from mixfeed_server.jobs.serving import one_batch
from mixfeed_server.jobs.spec import Request
from mixfeed_server.order.stochastic import StochasticPhase
from mixfeed_server.rpc.batch_encoding import encode_batch
from tests.datasets.reading import add
from tests.order import model
from tests.support.data import rows, write_jsonl


@pytest.fixture
def replica(store, open_library, data):
    for name in "ab":
        add(open_library(store), write_jsonl(data / f"{name}.jsonl", rows(name, 997)), name=name)
    return lambda store=store: Directory(store, open_library(store))


def request(**options):
    return Request(**{"weights": {"a": "2", "b": "1"}, "global_batch_size": 4} | options)


def samples(jobs, step, peek=False):
    batches = jobs.with_job("job", lambda job: one_batch(job, step, 0, 1, peek))
    return [tuple(each.values()) for each in Batch(memoryview(encode_batch(batches))).records()]


class Interrupted:
    """A store in which something else happens just before the first write to the catalog."""

    def __init__(self, store, interruption):
        self.store, self.interruptions = store, [interruption]

    def __getattr__(self, name):
        return getattr(self.store, name)

    def swap(self, space, expected, changes):
        if space == "catalog" and self.interruptions:
            self.interruptions.pop()()
        return self.store.swap(space, expected, changes)


def test_racing_creators_make_one_job(replica):
    with ThreadPoolExecutor(8) as pool:
        uids = pool.map(lambda _: replica().create("job", request()).uid, range(8))
    assert len(set(uids)) == 1


def test_a_dataset_is_not_removed_from_under_a_new_job(replica, store, open_library):
    catalog = open_library(Interrupted(store, lambda: replica().create("job", request()))).catalog
    with pytest.raises(DatasetInUse):
        catalog.remove_dataset("a")


def test_a_job_is_not_made_on_a_dataset_just_removed(replica, store, open_library):
    jobs = replica(Interrupted(store, lambda: open_library(store).catalog.remove_dataset("a")))
    with pytest.raises(NotFound, match="no dataset 'a'"):
        jobs.create("job", request())
    assert jobs.job_ids() == []


def test_replicas_never_lower_each_others_seal(replica):
    first, second = replica(), replica()
    first.create("job", request())
    second.fresh("job")
    assert samples(first, 9) == samples(second, 9, peek=True)
    samples(second, 3)
    assert replica().fresh("job").head.seal == 9


@pytest.mark.parametrize("step", [0, 5])
def test_a_job_made_again_is_not_served_from_a_stale_cache(replica, monkeypatch, step):
    first, second = replica(), replica()
    first.create("job", request())
    samples(first, 0)
    second.delete("job")
    second.create("job", request(weights={"b": "1"}))
    # A sealed step is noticed at the next rereading, and any other step at once.
    monkeypatch.setattr(directory, "_REREAD_SECONDS", 1000 if step else 0)
    assert {name for name, _ in samples(first, step)} == {"b"}


def test_a_late_delete_spares_a_namesake_and_a_real_one_leaves_nothing(replica, store):
    jobs = replica()
    old = jobs.create("job", request()).uid
    jobs.delete("job", old)
    assert store.keys(f"job/{old}", "") == []
    jobs.create("job", request())
    jobs.delete("job", old)
    assert jobs.job_ids() == ["job"]


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("head", {"edits": [{"at_step": 5}]}),
        ("head", {"version": 2}),
        ("recipe", {"order_version": 2}),
        ("recipe", {"new_field": 1}),
    ],
)
def test_a_job_from_a_later_release_is_refused(replica, store, key, change):
    space = f"job/{replica().create('job', request()).uid}"
    (raw,) = store.read(space, [key])
    store.swap(space, {}, {key: json.dumps(json.loads(raw) | change).encode()})
    with pytest.raises(UnreadableState, match="upgrade this server"):
        samples(replica(), 0)


def test_a_stochastic_job_resumes_from_a_mark(replica, store, monkeypatch):
    monkeypatch.setattr(marks, "SPACING", 10_000)
    jobs = replica()
    space = (
        f"job/{jobs.create('job', request(schedule='stochastic', shuffle='none', offset=7)).uid}"
    )
    stream = model.Stream({"a": 2, "b": 1}, "stochastic").take(7 + 4 * 20_001)
    expected = [(name, draw % 997) for name, draw in stream[-4:]]

    assert samples(jobs, 20_000, peek=True) == expected
    samples(jobs, 1)
    assert store.keys(space, "mark/") == ["mark/7"]  # never above the seal
    samples(jobs, 20_000)
    assert store.keys(space, "mark/") == ["mark/7", "mark/70000"]

    hashed, pick = [], StochasticPhase._pick
    monkeypatch.setattr(
        StochasticPhase, "_pick", lambda self, at: hashed.append(at) or pick(self, at)
    )
    assert samples(replica(), 20_000) == expected
    assert min(positions.start for positions in hashed) == 70_000
    with pytest.raises(InvalidArgument, match="goes at most 1,073,741,824 at once"):
        samples(jobs, 10**9)


@pytest.mark.parametrize("store_url", [None])
def test_a_job_of_ten_thousand_datasets(replica, store):
    dataset, files = store.read("catalog", ["dataset/a", "files/a"])
    names = [f"d{number}" for number in range(10_000)]
    for kind, value in [("dataset", dataset), ("files", files)]:
        renamed = {f"{kind}/{n}": value.replace(b'"a"', f'"{n}"'.encode(), 1) for n in names}
        store.swap("catalog", {}, renamed)
    jobs = replica()
    jobs.create("job", request(weights=dict.fromkeys(names, "1"), global_batch_size=10_000))
    batches = jobs.with_job("job", lambda job: one_batch(job, 10**9, 0, 1, False))
    assert sorted(Batch(memoryview(encode_batch(batches))).datasets) == sorted(names)
