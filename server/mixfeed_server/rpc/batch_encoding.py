"""Writes batches in protobuf's wire format without passing the samples through a message.

Serialised messages can be joined, so what all the batches of a read share is serialised once.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from mixfeed.batch import digest_of
from mixfeed.wire import field_opening
from mixfeed_proto.v1 import mixfeed_pb2 as pb
from mixfeed_server.jobs.engine import Batches
from mixfeed_server.order.hashing import Ints
from mixfeed_server.order.slicing import share


def encode_batch(batches: Batches) -> bytes:
    """Return the only batch as a Batch message."""
    (rest,) = without_samples(batches)
    parcel = batches.samples.parcel
    return parcel.wrapped(_opening(pb.Batch.DATA_FIELD_NUMBER, parcel.byte_count), rest)


def encode_stream_response(batches: Batches) -> bytes:
    """Return the batches as a StreamBatchesResponse message."""
    kind, parcel = pb.StreamBatchesResponse, batches.samples.parcel
    rest = [
        field_opening(kind.BATCHES_FIELD_NUMBER, len(each)) + each
        for each in without_samples(batches)
    ]
    return parcel.wrapped(_opening(kind.DATA_FIELD_NUMBER, parcel.byte_count), b"".join(rest))


def _opening(number: int, byte_count: int) -> bytes:
    """Open a field in eight bytes: an empty value, which the next replaces, and a long varint."""
    empty = field_opening(number, 0)
    length = [byte_count >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)]
    return empty + empty[:1] + bytes([*length, byte_count >> 28])


def without_samples(batches: Batches) -> Iterator[bytes]:
    """Yield each batch's Batch message, less its `data`."""
    course, plan, first = batches.engine.course, batches.plan, batches.steps.start
    dtype, whole_step = course.dtype(first), course.positions(first)
    shared = pb.Batch(
        rank=batches.rank,
        world_size=batches.world_size,
        next_history_hash=course.history_hash(first + 1),
        dtype=dtype,
        seed=course.spec.seed,
        overlap=course.spec.overlap,
    ).SerializeToString()
    position = whole_step[share(len(whole_step), batches.rank, batches.world_size)].start
    samples = batches.samples
    # First, and apart: hashing a batch sweeps the interpreter out of the processor's cache.
    digests = list(map(partial(digest_of, dtype), samples.ends, samples.of_each_batch()))
    rows = zip(
        _names(batches),
        _packed_rows(plan.epochs, "<i8"),
        _packed_rows(plan.indices, "<i8"),
        samples.ends,
        plan.is_padding.sum(axis=1).tolist(),
        samples.document_starts,
        digests,
        strict=True,
    )
    for row, (names, epochs, indices, ends, padding, documents, digest) in enumerate(rows):
        own = pb.Batch(
            step=first + row,
            position=position + row * len(whole_step),
            epochs=epochs,
            indices=indices,
            ends=ends,
            padding=padding,
            document_starts=documents,
            digest=digest,
        )
        yield shared + names + own.SerializeToString()


def _packed_rows(numbers: Ints, dtype: str) -> list[bytes]:
    rows = np.ascontiguousarray(numbers, dtype)
    packed: list[bytes] = rows.view(f"V{rows[0].nbytes}").ravel().tolist()
    return packed


def _names(batches: Batches) -> Iterator[bytes]:
    """Name every dataset of the job or that of every sample, whichever are fewer."""
    numbers, datasets = batches.plan.datasets, batches.engine.datasets
    opening = field_opening(pb.Batch.DATASETS_FIELD_NUMBER, 4 * numbers.shape[1])
    if len(datasets) <= numbers.shape[1]:
        names = pb.Batch(dataset_names=[each.name for each in datasets]).SerializeToString()
        return (names + opening + row for row in _packed_rows(numbers, "<u4"))
    places = opening + np.arange(numbers.shape[1], dtype="<u4").tobytes()
    by_sample = batches.engine.names[numbers].tolist()
    return (pb.Batch(dataset_names=row).SerializeToString() + places for row in by_sample)
