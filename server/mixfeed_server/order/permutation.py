"""Keyed permutations of range(size) that are computed, never stored.

A value is split into a row and a column of a grid just larger than `size`. Each Feistel round
moves one of the two by a hash of the other, which can be undone and so loses no value. A result
outside range(size) goes through again (cycle walking); the tight grid makes that rare.
"""

import numpy as np

from mixfeed_server.order.hashing import Ints, Words, hash_counters, subkeys

_ROUND_PAIRS = 4
# A round on a small grid has few outcomes, so it takes more of them to be uniform.
_SMALL_SIZE = 4096
_SMALL_ROUND_PAIRS = 12

_POWERS_OF_FOUR = 4 ** np.arange(1, 32, dtype=np.int64)
_HALF_WORD = np.uint64(32)


def permute(values: Ints, sizes: Ints, keys: Words, undo: bool = False) -> Ints:
    """Map each value through the permutation of range(size) that its key selects, or back."""
    result = np.empty_like(values)
    small = sizes <= _SMALL_SIZE
    for group, round_pairs in ((small, _SMALL_ROUND_PAIRS), (~small, _ROUND_PAIRS)):
        pending = np.flatnonzero(group)
        walking = values[pending]
        while len(pending):
            walking = _feistel(walking, sizes[pending], keys[pending], round_pairs, undo)
            result[pending] = walking
            outside = walking >= sizes[pending]
            pending, walking = pending[outside], walking[outside]
    return result


def _feistel(values: Ints, sizes: Ints, keys: Words, round_pairs: int, undo: bool) -> Ints:
    column_bits = (np.searchsorted(_POWERS_OF_FOUR, sizes) + 1).astype(np.uint64)
    column_mask = (np.uint64(1) << column_bits) - np.uint64(1)
    row_count = (sizes.view(np.uint64) + column_mask) >> column_bits
    rows, columns = values.view(np.uint64) >> column_bits, values.view(np.uint64) & column_mask

    def row_shift(pair_keys: Words) -> Words:
        return (hash_counters(~pair_keys, columns) >> _HALF_WORD) * row_count >> _HALF_WORD

    # Rows are taken modulo row_count with `minimum`: what is below zero wraps, and loses.
    for pair in reversed(range(round_pairs)) if undo else range(round_pairs):
        pair_keys = subkeys(keys, pair)
        if undo:
            rows -= row_shift(pair_keys)
            rows = np.minimum(rows, rows + row_count)
            columns -= hash_counters(pair_keys, rows)
            columns &= column_mask
        else:
            # Adding, where textbooks xor, reaches the odd permutations too.
            columns += hash_counters(pair_keys, rows)
            columns &= column_mask
            rows += row_shift(pair_keys)
            rows = np.minimum(rows, rows - row_count)
    permuted: Words = rows << column_bits | columns
    return permuted.view(np.int64)
