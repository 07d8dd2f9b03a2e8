"""What the store knows of a dataset."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from mixfeed.errors import InvalidArgument
from mixfeed_server.store.values import Part, Value


class Stamp(NamedTuple):
    """Changes whenever a file's contents may have. Unlike mtime, ctime cannot be set back."""

    byte_count: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, descriptor: int) -> "Stamp":
        status = os.fstat(descriptor)
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Options(Part, frozen=True, omit_defaults=True):
    """What the user said about how to read the files."""

    format: str = ""
    dtype: str = ""


class File(Part, frozen=True, omit_defaults=True):
    path: str
    stamp: Stamp
    digest: str
    format: str
    size: int  # records or tokens
    dtype: str = ""  # of tokens as they lie in the file, such as "<u2"
    data_offset: int = 0  # of the first token, in bytes
    index_digest: str = ""  # of a file that belongs to this one, such as Megatron's .idx


class Files(Value, frozen=True):
    """Kept apart from the Dataset, which is listed and compared far more often."""

    options: Options
    files: tuple[File, ...]


class Dataset(Value, frozen=True):
    name: str
    kind: Literal["records", "tokens"]
    size: int
    dtype: str  # empty for records
    fingerprint: str
    formats: tuple[str, ...]
    file_count: int
    byte_count: int


def describe(name: str, files: Sequence[File]) -> Dataset:
    filled = [file for file in files if file.size]
    if not filled:
        raise InvalidArgument(f"Dataset {name!r} would be empty: {files[0].path!r} has no samples.")
    for file in filled:
        if bool(file.dtype) != bool(filled[0].dtype):
            raise InvalidArgument(
                f"Dataset {name!r} mixes records and tokens: {filled[0].path!r} is "
                f"{filled[0].format} but {file.path!r} is {file.format}. Make two datasets."
            )
    # Paths stay out, so that the same data in another place is the same dataset.
    contents = [[f.format, f.digest, f.size, f.dtype, f.data_offset, f.index_digest] for f in files]
    return Dataset(
        name=name,
        kind="tokens" if filled[0].dtype else "records",
        size=sum(file.size for file in files),
        dtype=common_dtype(file.dtype for file in filled) if filled[0].dtype else "",
        fingerprint=short_hash(contents),
        formats=tuple(sorted({file.format for file in filled})),
        file_count=len(files),
        byte_count=sum(file.stamp.byte_count for file in files),
    )


def common_dtype(dtypes: Iterable[str]) -> str:
    """Return the smallest integer type that holds all of these."""
    common = np.result_type(*set(dtypes))
    if common.kind not in "iu":
        raise InvalidArgument(
            "No integer type holds both uint64 and signed tokens. Save them in one type."
        )
    return common.name


def short_hash(value: object) -> str:
    """Hash plain JSON data. Fingerprints and history hashes depend on this exact encoding."""
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()[:32]
