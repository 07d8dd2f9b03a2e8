from fractions import Fraction

import pytest

from mixfeed_server.order import MAX_POSITION
from mixfeed_server.order.slicing import Slicing
from mixfeed_server.order.weights import whole_weights


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([4, 2, 0], [2, 1, 0]),
        ([Fraction("0.7"), Fraction("0.3")], [7, 3]),
        ([Fraction("0.25"), 1], [1, 4]),
        ([3 * 10**30, 10**30], [3, 1]),
        ([2**31 - 1, 1], [2**31 - 1, 1]),
        ([10**30, 1, 0], [2**30, 1, 0]),
        ([2**32 - 7, 6, 1], [2**30 - 2, 2, 1]),  # 6 scales to 1.5, which rounds up
    ],
)
def test_whole_weights(given, expected):
    assert list(whole_weights(dict(zip("abc", given, strict=False))).values()) == expected


def test_weights_come_out_in_name_order():
    assert list(whole_weights({"b": 1, "a": 2, "B": 3})) == ["B", "a", "b"]


@pytest.mark.parametrize("world_size", [1, 2, 3, 8, 16, 48])
def test_elastic(world_size):
    slicing = Slicing(offset=5, global_batch_size=48)
    joined = [at for rank in range(world_size) for at in slicing.positions(2, rank, world_size)]
    assert joined == list(range(101, 149))


def test_the_last_step_holds_the_last_position():
    slicing = Slicing(offset=5, global_batch_size=48)
    assert MAX_POSITION in slicing.positions(slicing.last_step, 0, 1)
