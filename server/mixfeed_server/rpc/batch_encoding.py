"""Writes batches in protobuf's wire format without passing the samples through a message."""

import struct
from collections.abc import Iterator

from mixfeed.batch import digest_of
from mixfeed.wire import field_opening
from mixfeed_proto.v1 import mixfeed_pb2 as pb
from mixfeed_server.jobs.engine import Batches
from mixfeed_server.order.slicing import share


def encode_batches(batches: Batches) -> Iterator[bytes]:
    """Yield each as a Batch message."""
    return map(b"".join, _parts(batches))


def encode_stream_response(batches: Batches) -> bytes:
    """Return the batches as a StreamBatchesResponse message."""
    pieces: list[bytes | memoryview] = []
    for head, data in _parts(batches):
        length = len(head) + len(data)
        pieces += [field_opening(pb.StreamBatchesResponse.BATCHES_FIELD_NUMBER, length), head, data]
    return b"".join(pieces)


def _parts(batches: Batches) -> Iterator[tuple[bytes, bytes | memoryview]]:
    """Yield each Batch message as all that precedes its samples, and the samples."""
    course, datasets, plan = batches.engine.course, batches.engine.datasets, batches.plan
    first = batches.steps.start
    dtype, history_hash = course.dtype(first), course.history_hash(first + 1)
    whole_step, paddings = course.positions(first), plan.is_padding.sum(axis=1).tolist()
    position = whole_step[share(len(whole_step), batches.rank, batches.world_size)].start
    epochs, indices = plan.epochs.astype("<i8"), plan.indices.astype("<i8")
    for row, (step, (data, ends, documents)) in enumerate(
        zip(batches.steps, batches.samples, strict=True)
    ):
        numbers = plan.datasets[row].tolist()
        places = {number: place for place, number in enumerate(dict.fromkeys(numbers))}
        packed_ends = ends.astype("<i8").tobytes()
        message = pb.Batch(
            step=step,
            rank=batches.rank,
            world_size=batches.world_size,
            position=position + row * len(whole_step),
            next_history_hash=history_hash,
            dataset_names=[datasets[number].name for number in places],
            datasets=struct.pack(f"<{len(ends)}I", *map(places.__getitem__, numbers)),
            epochs=epochs[row].tobytes(),
            indices=indices[row].tobytes(),
            ends=packed_ends,
            dtype=dtype,
            padding=paddings[row],
            seed=course.spec.seed,
            overlap=course.spec.overlap,
            document_starts=b"" if documents is None else documents.astype("<i4").tobytes(),
            digest=digest_of(dtype, packed_ends, data),
        )
        yield (
            message.SerializeToString() + field_opening(pb.Batch.DATA_FIELD_NUMBER, len(data)),
            data,
        )
