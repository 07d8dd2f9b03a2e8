"""Tokens with no header, as nanoGPT's .bin and OLMo's .npy files hold them."""

import numpy as np

from mixfeed_server.formats import stand_ins
from mixfeed_server.formats.interface import Options
from mixfeed_server.formats.source import Source
from mixfeed_server.formats.tokens import TokenLayout


def layout(source: Source, options: Options) -> TokenLayout:
    stand_ins.refuse_lfs_pointer(source)
    # A wrong type gives plausible garbage, so it is never guessed.
    if not options.dtype:
        raise source.error(
            "has no header and no Megatron .idx beside it, so its integer type is unknown. "
            "Give dtype=, such as 'uint16'."
        )
    dtype = np.dtype(options.dtype).newbyteorder("<")
    return TokenLayout(dtype.str, 0, source.size // dtype.itemsize)
