"""Order version 1, frozen. Users' stored jobs depend on these values: never update them."""

import numpy as np
import pytest

from mixfeed_server.order.exact import ExactPhase
from mixfeed_server.order.shuffle import Blocks, Shuffle, Shuffler
from mixfeed_server.order.stochastic import StochasticPhase

MIX = {"A": 5, "B": 3, "C": 2}


def letters(phase, count):
    datasets, _ = phase.assign(range(phase.start, phase.start + count))
    return "".join(phase.names[number] for number in datasets)


def indices(shuffle, seed, count):
    draws = np.arange(count)
    return Shuffler(seed, [shuffle]).locate(np.zeros_like(draws), draws)[1].tolist()


@pytest.mark.parametrize(
    ("phase", "expected"),
    [
        (ExactPhase(0, MIX, {}), "ABACABACABABACABACAB"),
        (ExactPhase(0, dict.fromkeys("ABCDE", 1), {}), "ACEDBACEDBACEDBACEDB"),
        (StochasticPhase(0, MIX, {}, 0), "BAACCAAACAACBABAAABABABBAABAAA"),
        (StochasticPhase(0, MIX, {}, 2**64 - 1), "ACABAAAABBABBCBCAACCABBBACBBAC"),
    ],
)
def test_schedules(phase, expected):
    assert letters(phase, len(expected)) == expected


def test_phases_with_debts():
    second = ExactPhase(0, MIX, {}).reweight(4, {"A": 1, "C": 6})
    third = second.reweight(13, {"A": 2, "B": 2, "D": 3})
    fourth = third.reweight(22, MIX)
    assert [letters(phase, 9) for phase in (second, third, fourth)] == [
        "CCCACCCCC",
        "ADBDABDAD",
        "BABACABAC",
    ]


def test_full_shuffle():
    assert indices(Shuffle("web", 12, "full"), 0, 24) == [
        *[1, 11, 10, 8, 5, 7, 6, 2, 4, 3, 0, 9],
        *[1, 10, 5, 11, 0, 7, 8, 6, 4, 3, 2, 9],
    ]
    assert indices(Shuffle("wéb", 10**12, "full"), 42, 3) == [
        189586353555,
        918444962245,
        968773653379,
    ]


def test_blocks_shuffle():
    blocks = Blocks(np.array([0, 2, 5, 6, 9, 12]), per_window=2)
    assert indices(Shuffle("web", 12, "blocks", blocks), 0, 24) == [
        *[5, 0, 1, 7, 8, 6, 11, 9, 4, 3, 2, 10],
        *[8, 7, 6, 11, 9, 3, 2, 4, 10, 1, 5, 0],
    ]
