"""Replay: the registered bytes or a clear error, whatever happens to the files and the cache."""

import os
import random
import shutil

import numpy as np
import pytest

from mixfeed import AlreadyExists, BadData, DatasetChanged
from mixfeed_server.datasets.description import Options
from tests.datasets.reading import add, read_all
from tests.support.data import rows, write, write_jsonl, write_npy


@pytest.fixture(params=["jsonl", "npy"])
def path(request, data):
    if request.param == "jsonl":
        return write_jsonl(data / "a.jsonl", rows("a", 50))
    return write_npy(data / "a.npy", np.arange(5000, dtype="u2"))


def altered(path):
    saved = path.read_bytes()
    return saved[:-3] + b"7" + saved[-2:]


def overwrite_and_hide_it(path):
    before, saved = path.stat(), altered(path)
    with path.open("r+b") as file:
        file.write(saved)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "overwritten": overwrite_and_hide_it,
    "replaced": lambda path: write(path.with_name("new"), altered(path)).replace(path),
    "truncated": lambda path: os.truncate(path, 200),
    "appended": lambda path: path.write_bytes(path.read_bytes() + b"{}"),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("server", ["running", "restarted", "restarted with no cache"])
def test_a_changed_file_is_refused_until_it_is_put_back(
    open_library, tmp_path, path, change, server
):
    library, original = open_library(), path.read_bytes()
    dataset = add(library, path)
    expected = read_all(library, dataset)
    CHANGES[change](path)
    if "no cache" in server:
        shutil.rmtree(tmp_path / "cache")
    library = library if server == "running" else open_library()
    for _ in range(2):
        with pytest.raises(DatasetChanged, match=path.name):
            read_all(library, dataset)
    path.write_bytes(original)
    assert read_all(library, dataset) == expected


def test_moved_files_are_the_same_dataset(library, data, path):
    dataset = add(library, path)
    expected = read_all(library, dataset)
    assert add(library, path.rename(data / f"moved{path.suffix}")) == dataset
    assert read_all(library, dataset) == expected


def test_adding_other_contents_shows_the_difference(library, path):
    dataset = add(library, path)
    overwrite_and_hide_it(path)
    with pytest.raises(AlreadyExists, match=f"{path.name}.* in the registry but .* now"):
        add(library, path)
    assert library.catalog.all_datasets() == [dataset]


def test_a_file_that_is_written_to_during_registration(library, path):
    with pytest.raises(BadData, match="changed while it was read"):
        library.add("d", [str(path)], Options(), progress=lambda done, total: path.touch())


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_cache_changes_no_byte(open_library, tmp_path, data, seed):
    rng, library = random.Random(seed), open_library()
    dataset = add(library, write_jsonl(data / "a.jsonl", rows("a", 50)))
    assert read_all(library, dataset) == rows("a", 50)
    (index,) = (tmp_path / "cache").iterdir()
    saved, at = index.read_bytes(), rng.randrange(index.stat().st_size)
    flipped = saved[:at] + bytes([saved[at] ^ 1 << rng.randrange(8)]) + saved[at + 1 :]
    damage = [flipped, saved[:at], bytes(len(saved)), saved[16:] + saved[:16], rng.randbytes(800)]
    index.write_bytes(damage[seed % 5])
    assert read_all(library if seed % 2 else open_library(), dataset) == rows("a", 50)


def test_more_files_than_may_be_open(library, data):
    for number in range(1500):
        write_npy(data / f"{number:04}.npy", np.array([number], "u2"))
    before = len(os.listdir("/dev/fd"))
    assert read_all(library, add(library, data)) == list(range(1500))
    assert len(os.listdir("/dev/fd")) - before < 512
