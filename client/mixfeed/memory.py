"""Spares batches the page faults of fresh memory."""

import numpy as np


def reuse_large_buffers() -> None:
    """Make glibc keep freed batch-sized buffers, where it would return each to the kernel.

    It raises its thresholds by itself to the size of any large block that is freed, up to 32 MiB.
    That happens sooner or later in most programs, and leaves a user's own malloc settings alone.
    """
    np.empty(2**25 - 2**16, np.uint8)
