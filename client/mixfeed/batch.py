"""One rank's samples for one step."""

import itertools
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from mixfeed import checks
from mixfeed.errors import InvalidArgument, Unavailable
from mixfeed.memory import writable
from mixfeed.records import decode_records
from mixfeed.wire import take_field
from mixfeed_proto.v1 import mixfeed_pb2 as pb

_IGNORED_LABEL = -100


class Batch:
    """Samples in position order. Joined in rank order, a step's batches are the global batch.

    Attributes:
        step: The step that this batch belongs to.
        rank, world_size: Which share of the step it is.
        position: The first sample's place in the job's global stream.
        digest: A hash of the samples, in hexadecimal. Equal digests mean equal samples.
        byte_count: The size of the samples.
        datasets: For each sample, its dataset's name.
        indices: For each sample, its index in its dataset.
        epochs: For each sample, how many passes over its dataset came before.
    """

    def __init__(self, data: bytearray | memoryview, message: pb.Batch) -> None:
        """`data` can be written to, and the message has all else."""
        self._data, self._message = data, message
        self._ends, self._dtype = message.ends, message.dtype
        self.step, self.rank, self.world_size = message.step, message.rank, message.world_size
        self.position, self.digest, self.byte_count = message.position, message.digest, len(data)

    def __len__(self) -> int:
        return len(self._ends) // 8

    def __reduce__(self) -> tuple[object, ...]:
        return _restored, (bytearray(self._data), self._message.SerializeToString())

    def __repr__(self) -> str:
        return (
            f"<Batch step={self.step} rank={self.rank}/{self.world_size} "
            f"samples={len(self)} digest={self.digest}>"
        )

    @cached_property
    def datasets(self) -> list[str]:
        names = list(self._message.dataset_names)
        return [names[place] for place in _unpacked(self._message.datasets, "<u4")]

    @cached_property
    def indices(self) -> list[int]:
        return _unpacked(self._message.indices, "<i8")

    @cached_property
    def epochs(self) -> list[int]:
        return _unpacked(self._message.epochs, "<i8")

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        """For each sample, False if it is a copy that only fills a padded last step."""
        padding = self._message.padding
        return np.repeat([True, False], [len(self) - padding, padding])

    @cached_property
    def seeds(self) -> list[int]:
        """For each sample, a number below 2^63 that depends only on its position and the job's
        seed. Augmentation that is seeded with it is the same on any world size."""
        positions = range(self.position, self.position + len(self))
        return [
            xxhash.xxh3_64_intdigest(at.to_bytes(8, "little"), self._message.seed) >> 1
            for at in positions
        ]

    @cached_property
    def tokens(self) -> NDArray[np.integer]:
        """A token job's samples, as a writable array [batch size, seq_len + overlap]."""
        if not self._dtype:
            raise _WrongKind("This batch holds records, not tokens. Use batch.records().")
        dtype = np.dtype(self._dtype).newbyteorder("<")
        return np.frombuffer(self._data, dtype).reshape(len(self), -1)

    @cached_property
    def cu_seqlens(self) -> NDArray[np.int32]:
        """Where each document starts in `tokens.ravel()`, and then its length.

        Every row starts a document. Where the data has no boundaries, only the rows do.
        """
        rows = np.arange(len(self) + 1) * self.tokens.shape[1]
        return np.union1d(rows, np.frombuffer(self._message.document_starts, "<i4")).astype(
            np.int32
        )

    @cached_property
    def position_ids(self) -> NDArray[np.int64]:
        """For each token, how many of its document stand before it in its row."""
        starts = np.repeat(self.cu_seqlens[:-1], np.diff(self.cu_seqlens))
        return (np.arange(self.tokens.size) - starts).reshape(self.tokens.shape)

    def arrays(self, dtype: DTypeLike = "int32") -> dict[str, NDArray[np.integer]]:
        """Return `input_ids`, `labels` and `position_ids`, each [batch size, seq_len].

        With an overlap, each label is the next token. Without, labels equal the inputs, for
        models that shift them themselves. Padding has the label -100, which losses ignore.
        """
        tokens, kind = self.tokens, np.dtype(dtype)
        is_safe = kind.kind == "i" and (
            np.can_cast(tokens.dtype, kind) or tokens.max() <= np.iinfo(kind.name).max
        )
        if not is_safe:
            raise InvalidArgument(f"dtype={kind.name!r} cannot hold these labels. Use 'int64'.")
        overlap = self._message.overlap
        seq_len, shift = tokens.shape[1] - overlap, min(overlap, 1)
        labels = tokens[:, shift : seq_len + shift].astype(kind)
        labels[~self.mask] = _IGNORED_LABEL
        return {
            "input_ids": tokens[:, :seq_len].astype(kind),
            "labels": labels,
            "position_ids": self.position_ids[:, :seq_len].astype(kind),
        }

    def split(self, size: int) -> list["Batch"]:
        """Return micro-batches of this many samples, in order. The last may have fewer."""
        size = checks.integer("size", size, 1)
        return [
            self._part(start, min(start + size, len(self))) for start in range(0, len(self), size)
        ]

    def records(self) -> list[Any]:
        """Return a record job's samples, decoded."""
        if self._dtype:
            raise _WrongKind("This batch holds tokens, not records. Use batch.tokens.")
        return decode_records(memoryview(self._data), _unpacked(self._ends, "<i8"))

    def _part(self, start: int, stop: int) -> "Batch":
        whole, edges = self._message, np.frombuffer(bytes(8) + self._ends, "<i8")[start : stop + 1]
        data, part = bytearray(memoryview(self._data)[edges[0] : edges[-1]]), pb.Batch()
        part.CopyFrom(whole)
        part.position, part.ends = self.position + start, (edges[1:] - edges[0]).tobytes()
        part.datasets = whole.datasets[4 * start : 4 * stop]
        part.epochs, part.indices = (
            each[8 * start : 8 * stop] for each in (whole.epochs, whole.indices)
        )
        if whole.document_starts:
            starts, width = np.frombuffer(whole.document_starts, "<i4"), self.tokens.shape[1]
            first, last = starts.searchsorted([start * width, stop * width])
            part.document_starts = (starts[first:last] - start * width).tobytes()
        part.padding = int(np.count_nonzero(~self.mask[start:stop]))
        part.digest = digest_of(self._dtype, part.ends, data)
        return Batch(data, part)


class _WrongKind(InvalidArgument, AttributeError):
    """Lets `hasattr(batch, "tokens")` tell the two kinds of batch apart."""


def read_batch(serialised: bytes) -> Batch:
    data, rest = take_field(writable(serialised), pb.Batch.DATA_FIELD_NUMBER)
    return _checked(Batch(data, pb.Batch.FromString(rest)))


def read_stream_response(serialised: bytes) -> list[tuple[Batch, str]]:
    """Return each batch, with the history hash of the step after it."""
    data, rest = take_field(writable(serialised), pb.StreamBatchesResponse.DATA_FIELD_NUMBER)
    messages = list(pb.StreamBatchesResponse.FromString(rest).batches)
    stops = itertools.accumulate(int.from_bytes(each.ends[-8:], "little") for each in messages)
    parts = [data[start:stop] for start, stop in itertools.pairwise([0, *stops])]
    batches = list(map(Batch, parts, messages))
    # Last, and apart: hashing a batch sweeps the interpreter out of the processor's cache.
    return [(_checked(batch), batch._message.next_history_hash) for batch in batches]


def _checked(batch: Batch) -> Batch:
    if digest_of(batch._dtype, batch._ends, batch._data) != batch.digest:
        raise Unavailable(f"Step {batch.step} was damaged on its way from the server.")
    return batch


def _restored(data: bytearray, message: bytes) -> Batch:
    return Batch(data, pb.Batch.FromString(message))


def digest_of(dtype: str, ends: bytes, data: bytes | bytearray | memoryview) -> str:
    """Hash samples as mixfeed.proto lays down."""
    hasher = xxhash.xxh3_128(dtype.encode() + b"\0" + (len(ends) // 8).to_bytes(8, "little"))
    hasher.update(ends)
    hasher.update(data)
    return hasher.hexdigest()


def _unpacked(packed: bytes, dtype: str) -> list[int]:
    numbers: list[int] = np.frombuffer(packed, dtype).tolist()
    return numbers
