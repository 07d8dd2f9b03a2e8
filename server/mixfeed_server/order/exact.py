"""The `exact` schedule: round-robin with remainder counters, in closed form.

Two datasets are easy: of the first n positions, `(n * w_left + carry) // W` go to the left one.
More datasets hang on a Huffman tree whose every node splits its own positions in that way. Each
split is off by at most 1/2, and the weights on a Huffman path grow at least like the Fibonacci
numbers, so a dataset is never 1.7 samples from its share, however many datasets there are.
"""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from mixfeed_server.order import ENDLESS
from mixfeed_server.order.hashing import Ints
from mixfeed_server.order.phases import Phase

ONE_SAMPLE = 2**32  # debts are fixed-point numbers


@dataclass(frozen=True)
class ExactPhase(Phase):
    debts: Mapping[str, int] = field(default_factory=dict)
    """Samples owed less samples drawn before `start`. Without it, short phases starve a small
    weight, because each would round it down to nothing."""

    def assign(self, positions: range) -> tuple[Ints, Ints]:
        tree = self._tree
        counts = np.arange(positions.start, positions.stop, dtype=np.int64) - self.start
        # The stream repeats every `total` positions, and a remainder cannot overflow.
        periods, counts = np.divmod(counts, tree.total)
        nodes = np.full(len(counts), tree.root)
        for _ in tree.levels:
            weight, left_weight = tree.weight[nodes], tree.left_weight[nodes]
            went_left, remainder = np.divmod(counts * left_weight + tree.carry[nodes], weight)
            goes_left = remainder + left_weight >= weight
            counts = np.where(goes_left, went_left, counts - went_left)
            nodes = np.where(goes_left, tree.left[nodes], tree.right[nodes])
        return nodes, self._first_draws[nodes] + periods * self._weights[nodes] + counts

    def draws_before(self, position: int) -> Ints:
        tree = self._tree
        counts = np.zeros(len(tree.weight), np.int64)
        periods, counts[tree.root] = divmod(position - self.start, tree.total)
        for nodes in tree.levels:
            numerators = counts[nodes] * tree.left_weight[nodes] + tree.carry[nodes]
            went_left = numerators // tree.weight[nodes]
            counts[tree.left[nodes]] = went_left
            counts[tree.right[nodes]] = counts[nodes] - went_left
        return self._first_draws + periods * self._weights + counts[: len(self.names)]

    def positions_of(self, datasets: Ints, draws: Ints) -> Ints:
        tree, nodes = self._tree, datasets
        periods, counts = np.divmod(draws - self._first_draws[nodes], self._weights[nodes])
        for _ in tree.levels:
            parents = tree.parent[nodes]
            weight, left_weight = tree.weight[parents], tree.left_weight[parents]
            carry, is_left = tree.carry[parents], tree.left[parents] == nodes
            # The right side counts as the left does, with the opposite carry.
            own_weight = np.where(is_left, left_weight, weight - left_weight)
            carry = np.where(is_left, carry, weight - 1 - carry)
            above = ((counts + 1) * weight - carry - 1) // np.maximum(own_weight, 1)
            counts, nodes = np.where(nodes == parents, counts, above), parents
        most = (ENDLESS - self.start) // tree.total - 1
        positions = self.start + np.minimum(periods, most) * tree.total + counts
        return np.where(periods > most, ENDLESS, positions)

    def advance(self, position: int) -> Self:
        return self

    def _followed_by(self, position: int, weights: Mapping[str, int]) -> Self:
        draws = self.named_draws_before(position)
        debts = {}
        for name, weight in self.weights.items():
            owed = (position - self.start) * weight * ONE_SAMPLE // self._tree.total
            drawn = (draws[name] - self.draws.get(name, 0)) * ONE_SAMPLE
            debts[name] = self.debts.get(name, 0) + owed - drawn
        return type(self)(position, weights, draws, debts)

    @cached_property
    def _tree(self) -> "_Tree":
        return _Tree(list(self.weights.values()), [self.debts.get(name, 0) for name in self.names])


class _Tree:
    """A Huffman tree as arrays indexed by node. The first nodes are the datasets.

    A leaf sends everything left, to itself, so that all positions can take the same number of
    steps down the tree.
    """

    def __init__(self, weights: list[int], debts: list[int]) -> None:
        rows = [(1, 1, 0, leaf, leaf) for leaf in range(len(weights))]
        # Datasets are numbered in name order, so the least leaf stands for the least name.
        heap = [(weight, leaf, leaf, debts[leaf]) for leaf, weight in enumerate(weights) if weight]
        heapq.heapify(heap)
        while len(heap) > 1:
            first, second = heapq.heappop(heap), heapq.heappop(heap)
            if second[0] > first[0]:
                first, second = second, first
            left_weight, left_least, left, left_debt = first
            right_weight, right_least, right, right_debt = second
            weight = left_weight + right_weight
            carry = _carry(weight, left_debt * right_weight - right_debt * left_weight)
            least = min(left_least, right_least)
            heapq.heappush(heap, (weight, least, len(rows), left_debt + right_debt))
            rows.append((weight, left_weight, carry, left, right))

        self.total, _, self.root, _ = heap[0]
        columns = np.array(rows, np.int64).T.copy()
        self.weight, self.left_weight, self.carry, self.left, self.right = columns
        self.levels: list[Ints] = []  # the inner nodes, from the root down
        nodes = np.array([self.root], np.int64)
        while len(nodes := nodes[nodes >= len(weights)]):
            self.levels.append(nodes)
            nodes = np.concatenate([self.left[nodes], self.right[nodes]])

    @cached_property
    def parent(self) -> Ints:
        """The root is its own."""
        nodes = np.arange(len(self.weight))
        parent, inner = nodes.copy(), nodes[self.left != nodes]
        parent[self.left[inner]] = parent[self.right[inner]] = inner
        return parent


def _carry(weight: int, lean_left: int) -> int:
    """Round to nearest, leaning toward the side that is owed more."""
    return min(max((weight * ONE_SAMPLE // 2 + lean_left) // ONE_SAMPLE, 0), weight - 1)
