"""Spares batches a copy, and the page faults of fresh memory."""

import numpy as np

_LEAST_UNCOPIED_BYTES = 2**16


def reuse_large_buffers() -> None:
    """Make glibc keep freed batch-sized buffers, where it would return each to the kernel.

    It raises its thresholds by itself to the size of any large block that is freed, up to 32 MiB.
    That happens sooner or later in most programs, and leaves a user's own malloc settings alone.
    """
    np.empty(2**25 - 2**16, np.uint8)


class _Owned:
    """Offers NumPy the memory of some bytes, and keeps them alive."""

    def __init__(self, data: bytes) -> None:
        self._data, address = data, np.frombuffer(data, np.uint8).ctypes.data
        self.__array_interface__ = {
            "version": 3,
            "shape": (len(data),),
            "typestr": "|u1",
            "data": (address, False),
        }


def writable(data: bytes) -> memoryview:
    """Only for bytes that nothing else refers to, such as a message that has just arrived."""
    if len(data) < _LEAST_UNCOPIED_BYTES:
        return memoryview(bytearray(data))
    return np.asarray(_Owned(data)).data
