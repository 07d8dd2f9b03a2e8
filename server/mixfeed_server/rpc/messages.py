"""Converts between protobuf messages and the server's own types."""

from collections.abc import Iterable
from typing import Any

import msgspec

from mixfeed_proto.v1 import mixfeed_pb2 as pb
from mixfeed_server.datasets.description import Dataset, File
from mixfeed_server.formats.interface import Options
from mixfeed_server.jobs.cursor import Answer
from mixfeed_server.jobs.job import Job
from mixfeed_server.jobs.spec import Request


def optional(message: Any, field: str) -> int | None:
    return getattr(message, field) if message.HasField(field) else None


def dataset_message(dataset: Dataset, files: Iterable[File] = ()) -> pb.Dataset:
    return pb.Dataset(
        name=dataset.name,
        kind=dataset.kind,
        size=dataset.size,
        dtype=dataset.dtype,
        fingerprint=dataset.fingerprint,
        formats=dataset.formats,
        file_count=dataset.file_count,
        byte_count=dataset.byte_count,
        skipped_rows=dataset.skipped_rows,
        files=[
            pb.DatasetFile(
                path=file.path,
                format=file.format,
                size=file.size,
                byte_count=file.stamp.byte_count,
                digest=file.digest,
                skipped_rows=file.skipped_rows,
                first_skipped=file.first_skipped,
            )
            for file in files
        ],
    )


def dataset_options(request: pb.AddDatasetRequest) -> Options:
    ending = request.WhichOneof("end_of_document")
    return Options(
        format=request.format,
        dtype=request.dtype,
        field=request.field,
        fields=tuple(request.fields),
        tokenizer=request.tokenizer,
        end_of_document=getattr(request, ending) if ending else None,
        delimiter=request.delimiter,
        skip_bad_rows=request.skip_bad_rows,
    )


def job_request(spec: pb.JobSpec) -> Request:
    return Request(
        weights=dict(spec.weights),
        global_batch_size=spec.global_batch_size,
        seed=spec.seed,
        schedule=spec.schedule or Request.schedule,
        shuffle=spec.shuffle or Request.shuffle,
        offset=spec.offset,
        seq_len=optional(spec, "seq_len"),
        overlap=spec.overlap,
        on_exhausted=spec.on_exhausted or Request.on_exhausted,
        seal_ahead=spec.seal_ahead,
    )


def job_message(job: Job) -> pb.Job:
    spec = job.recipe.spec
    spec_fields = msgspec.structs.asdict(spec)
    spec_fields["weights"] = {name: str(weight) for name, weight in spec.weights.items()}
    return pb.Job(
        job_id=job.job_id,
        uid=job.uid,
        spec=pb.JobSpec(**spec_fields),
        world_size=job.head.world_size,
        cursor=job.read_cursor().step,
        seal=job.head.seal,
        order_version=job.recipe.order_version,
        datasets=[
            pb.JobDataset(
                name=each.name,
                fingerprint=each.fingerprint,
                weight=spec.weights[each.name],
                samples=each.samples,
                shuffle=each.shuffle,
            )
            for each in job.recipe.datasets
        ],
    )


def cursor_message(answer: Answer) -> pb.CursorWrite:
    outcome = pb.CursorWrite.Outcome.Value(f"OUTCOME_{answer.outcome.name}")
    return pb.CursorWrite(outcome=outcome, revision=answer.revision, ticket=answer.ticket)
