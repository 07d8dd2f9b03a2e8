"""Copies from mapped files, at the speed of memory and with no risk of SIGBUS.

This process never touches a mapping, since that kills it if the file was cut short. It asks the
kernel to write from the mapping to this very process, and a missing page then only ends the call.
"""

import mmap
import os
import threading
import weakref

import numpy as np

from mixfeed_server.datasets.reading.scattered_reads import Bytes
from mixfeed_server.datasets.reading.system_calls import NUMBERS, call
from mixfeed_server.order.hashing import Ints

_MOST_RANGES = 1024  # IOV_MAX


class _Budget:
    """A mapping pays only while its pages stay in memory, and its page tables grow with it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # a collection may release a mapping while it is held
        self.bytes_left = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 4


_budget = _Budget()


def map_file(owner: object, descriptor: int, byte_count: int) -> int:
    """Return the address of a mapping that lasts as long as its owner, or 0 for none."""
    with _budget.lock:
        if not (NUMBERS and 0 < byte_count <= _budget.bytes_left):
            return 0
        address = call(NUMBERS.mmap, 0, byte_count, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address < 0:
            return 0
        _budget.bytes_left -= byte_count
    # Without this, each sample that is not in memory would bring in all its neighbours.
    call(NUMBERS.madvise, address, byte_count, mmap.MADV_RANDOM)
    weakref.finalize(owner, _unmap, NUMBERS.munmap, address, byte_count).atexit = False
    return address


def copy_into(out: Bytes, places: Ints, addresses: Ints, counts: Ints) -> bool:
    """Fill `out[place : place + count]` from each address. Return False on any trouble."""
    if not NUMBERS or places.min() < 0 or (places + counts).max() > out.nbytes:
        return False
    sources = np.stack([addresses, counts], axis=1)
    for first in range(0, len(places), _MOST_RANGES):
        part = slice(first, first + _MOST_RANGES)
        targets = _joined(out.ctypes.data + places[part], counts[part])
        vectors = sources[part].ctypes.data, len(sources[part]), targets.ctypes.data, len(targets)
        if call(NUMBERS.process_vm_writev, os.getpid(), *vectors, 0) != counts[part].sum():
            return False
    return True


def _joined(starts: Ints, counts: Ints) -> Ints:
    """The kernel looks up each target's pages anew, so give it few targets."""
    stops = starts + counts
    breaks = (starts[1:] != stops[:-1]).nonzero()[0]
    targets = np.empty((len(breaks) + 1, 2), np.int64)
    targets[0, 0], targets[1:, 0] = starts[0], starts[breaks + 1]
    targets[-1, 1], targets[:-1, 1] = stops[-1], stops[breaks]
    targets[:, 1] -= targets[:, 0]
    return targets


def _unmap(munmap: int, address: int, byte_count: int) -> None:
    call(munmap, address, byte_count)
    with _budget.lock:
        _budget.bytes_left += byte_count
