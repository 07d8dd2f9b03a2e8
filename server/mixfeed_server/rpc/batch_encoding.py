"""Writes batches in protobuf's wire format without passing the samples through a message."""

import struct
from collections.abc import Iterator

from mixfeed.batch import digest_of
from mixfeed.wire import field_opening
from mixfeed_proto.v1 import mixfeed_pb2 as pb
from mixfeed_server.jobs.job import Batches


def encode_batch(batches: Batches) -> bytes:
    """Return the only batch as a Batch message."""
    (parts,) = _parts(batches)
    return b"".join(parts)


def encode_stream_response(batches: Batches) -> bytes:
    """Return the batches as a StreamBatchesResponse message."""
    pieces: list[bytes | memoryview] = []
    for head, data in _parts(batches):
        length = len(head) + len(data)
        pieces += [field_opening(pb.StreamBatchesResponse.BATCHES_FIELD_NUMBER, length), head, data]
    return b"".join(pieces)


def _parts(batches: Batches) -> Iterator[tuple[bytes, bytes | memoryview]]:
    """Yield each Batch message as all that precedes its samples, and the samples."""
    job, plan = batches.job, batches.plan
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
            position=job.slicing.positions(step, batches.rank, batches.world_size).start,
            next_history_hash=job.history_hash(step + 1),
            dataset_names=[job.recipe.datasets[number].name for number in places],
            datasets=struct.pack(f"<{len(ends)}I", *map(places.__getitem__, numbers)),
            epochs=epochs[row].tobytes(),
            indices=indices[row].tobytes(),
            ends=packed_ends,
            dtype=job.dtype,
            document_starts=b"" if documents is None else documents.astype("<i4").tobytes(),
            digest=digest_of(job.dtype, packed_ends, data),
        )
        yield (
            message.SerializeToString() + field_opening(pb.Batch.DATA_FIELD_NUMBER, len(data)),
            data,
        )
