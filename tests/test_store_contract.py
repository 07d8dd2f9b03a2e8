"""What the server relies on from any store."""

from concurrent.futures import ThreadPoolExecutor

import pytest


def test_values_are_opaque_and_absent_is_not_empty(store):
    values = {"binary": bytes(range(256)), "empty": b"", "large": b"x" * 2**22}
    assert store.swap("s", dict.fromkeys(values), values)
    assert store.read("s", [*values, "absent"]) == [*values.values(), None]
    assert not store.swap("s", {"empty": None}, {})
    assert not store.swap("s", {"absent": b""}, {})
    assert store.read("s", []) == []


@pytest.mark.parametrize("wrong", [{"b": b"0"}, {"b": None}, {"c": b"2"}])
def test_a_swap_changes_all_or_nothing(store, wrong):
    store.swap("s", {}, {"a": b"1", "b": b"2"})
    changes = {"a": None, "b": b"3", "c": b"4"}
    assert not store.swap("s", {"a": b"1"} | wrong, changes)
    assert store.read("s", ["a", "b", "c"]) == [b"1", b"2", None]
    assert store.swap("s", {"a": b"1", "b": b"2", "c": None}, changes)
    assert store.read("s", ["a", "b", "c"]) == [None, b"3", b"4"]


def test_keys_are_plain_text(store):
    keys = ["p/*", "p/%", "p/_", "p/{a}", "p/'; --", "p/é", "p/A", "p/a"]
    store.swap("s", {}, dict.fromkeys([*keys, "q/a", "P/a"], b"1"))
    assert store.keys("s", "p/") == sorted(keys)
    assert store.keys("s", "p/%") == ["p/%"]
    assert store.keys("s", "p/*") == ["p/*"]


def test_spaces_are_apart(store):
    for space in ("a", "ab"):
        store.swap(space, {}, {"key": space.encode()})
    store.drop("a")
    store.drop("a")
    assert store.keys("a", "") == []
    assert store.read("ab", ["key"]) == [b"ab"]


def test_racing_writers_lose_no_update(store):
    def increment(_):
        while True:
            (old,) = store.read("s", ["count"])
            if store.swap("s", {"count": old}, {"count": b"%d" % (int(old or 0) + 1)}):
                return

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(increment, range(100)))
    assert store.read("s", ["count"]) == [b"100"]


def test_twenty_thousand_keys_at_once(store):
    values = {f"key{number}": b"%d" % number for number in range(20_000)}
    assert store.swap("s", dict.fromkeys(values), values)
    assert store.read("s", list(values)) == list(values.values())
