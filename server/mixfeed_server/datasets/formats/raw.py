"""Tokens with no header, as nanoGPT's .bin and OLMo's .npy files hold them."""

import numpy as np

from mixfeed_server.datasets.description import Options
from mixfeed_server.datasets.formats.tokens import TokenLayout
from mixfeed_server.datasets.source import Source


def layout(source: Source, options: Options) -> TokenLayout:
    if not source.stamp.byte_count:
        return TokenLayout(np.dtype(options.dtype or "uint8").str, 0, 0)
    # A wrong type gives plausible garbage, so it is never guessed.
    if not options.dtype:
        raise source.error(
            "has no header and no Megatron .idx beside it, so its integer type is unknown. "
            "Give dtype=, such as 'uint16'."
        )
    dtype = np.dtype(options.dtype).newbyteorder("<")
    return TokenLayout(dtype.str, 0, source.stamp.byte_count // dtype.itemsize)
