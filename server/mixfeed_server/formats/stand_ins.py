"""Files that often lie where data is expected, and that a lenient reader would take for it."""

import re

from mixfeed_server.formats.source import Source

_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n")
_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06", b"PK\x07\x08")  # usual, empty and split


def refuse_lfs_pointer(source: Source) -> None:
    if _LFS_POINTER.match(source.head):
        raise source.error(
            "is a Git LFS pointer, not the data. Run `git lfs pull` in its repository."
        )


def refuse_zip(source: Source) -> None:
    if source.head.startswith(_ZIP_STARTS):
        raise source.error(
            "is a zip archive, as .npz, .xlsx and PyTorch files are too. "
            "Unpack it, or save its data in another format."
        )
