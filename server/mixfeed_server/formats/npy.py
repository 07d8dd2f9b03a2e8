"""NumPy's .npy files. An array of several dimensions is read row after row."""

import io
import math
import tokenize
import warnings

from numpy.lib import format as npy_format

from mixfeed_server.formats.interface import Options
from mixfeed_server.formats.source import Source
from mixfeed_server.formats.tokens import TokenLayout

_MOST_HEADER_BYTES = 2**14


def recognise(source: Source) -> bool:
    return source.head.startswith(npy_format.MAGIC_PREFIX)


def layout(source: Source, options: Options) -> TokenLayout:
    header = io.BytesIO(source.read(0, _MOST_HEADER_BYTES))
    try:
        with warnings.catch_warnings(action="ignore"):  # headers that Python 2 wrote are fine
            if npy_format.read_magic(header) == (1, 0):
                shape, by_column, dtype = npy_format.read_array_header_1_0(header)
            else:
                shape, by_column, dtype = npy_format.read_array_header_2_0(header)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError):
        raise source.error("has no valid .npy header.") from None
    if dtype.kind not in "iu" or min(shape, default=-1) < 0:
        raise source.error(f"holds {dtype.name} of shape {shape}, not an array of integer tokens.")
    if by_column and sum(length > 1 for length in shape) > 1:
        raise source.error("is in Fortran order. Save np.ascontiguousarray(tokens) instead.")
    return TokenLayout(dtype.str, header.tell(), math.prod(shape))
