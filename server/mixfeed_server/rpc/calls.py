"""The calls with one request and one response, as plain blocking functions."""

from concurrent.futures import Future
from contextlib import suppress

from mixfeed import checks
from mixfeed.errors import NotFound
from mixfeed_proto.v1 import mixfeed_pb2 as pb
from mixfeed_server.datasets.catalog import Catalog
from mixfeed_server.jobs.cursor import Answer
from mixfeed_server.jobs.directory import Directory
from mixfeed_server.jobs.job import Job
from mixfeed_server.jobs.serving import one_batch
from mixfeed_server.rpc import messages
from mixfeed_server.rpc.batch_encoding import encode_batch
from mixfeed_server.rpc.messages import optional


class Calls:
    def __init__(self, catalog: Catalog, jobs: Directory) -> None:
        self._catalog, self._jobs = catalog, jobs

    def get_dataset(self, request: pb.GetDatasetRequest) -> pb.Dataset:
        dataset, files = self._catalog.dataset_with_files(checks.name("name", request.name))
        return messages.dataset_message(dataset, files.files)

    def list_datasets(self, request: pb.ListDatasetsRequest) -> pb.ListDatasetsResponse:
        datasets = self._catalog.all_datasets()
        return pb.ListDatasetsResponse(datasets=map(messages.dataset_message, datasets))

    def remove_dataset(self, request: pb.RemoveDatasetRequest) -> pb.RemoveDatasetResponse:
        self._catalog.remove_dataset(checks.name("name", request.name), request.fingerprint)
        return pb.RemoveDatasetResponse()

    def create_job(self, request: pb.CreateJobRequest) -> pb.Job:
        spec, world_size = messages.job_request(request.spec), optional(request, "world_size")
        return messages.job_message(self._jobs.create(request.job_id, spec, world_size))

    def get_job(self, request: pb.GetJobRequest) -> pb.Job:
        return messages.job_message(self._jobs.fresh(request.job_id))

    def list_jobs(self, request: pb.ListJobsRequest) -> pb.ListJobsResponse:
        response = pb.ListJobsResponse()
        for job_id in self._jobs.job_ids():
            with suppress(NotFound):  # deleted meanwhile
                response.jobs.append(messages.job_message(self._jobs.fresh(job_id)))
        return response

    def delete_job(self, request: pb.DeleteJobRequest) -> pb.DeleteJobResponse:
        self._jobs.delete(request.job_id, request.uid)
        return pb.DeleteJobResponse()

    def get_batch(self, request: pb.GetBatchRequest) -> bytes:
        world_size = optional(request, "world_size")
        batches = self._jobs.with_job(
            request.job_id,
            lambda job: one_batch(job, request.step, request.rank, world_size, request.peek),
        )
        return encode_batch(batches)

    def open_loader(self, request: pb.OpenLoaderRequest) -> pb.OpenLoaderResponse:
        job = self._jobs.fresh(request.job_id)
        world_size = job.check_rank(request.rank, optional(request, "world_size"))
        cursor = job.read_cursor()
        step = request.step if request.HasField("step") else cursor.step
        job.check_place(step, request.history_hash)
        place = pb.Place(
            job_id=job.job_id, step=step, history_hash=job.history_hash(step), uid=job.uid
        )
        return pb.OpenLoaderResponse(
            place=place,
            world_size=world_size,
            revision=cursor.revision,
            prefetch_bytes=job.prefetch_bytes,
        )

    def report_progress(self, request: pb.ReportProgressRequest) -> Future[Answer]:
        job = self._job_at(request.place)
        world_size = job.check_rank(request.rank, request.world_size)
        report = (request.rank, world_size, request.place.step, request.seen_revision)
        if ticket := request.ticket:
            return job.cursor_writer.submit(lambda cursor: cursor.report(*report, ticket))
        return job.cursor_writer.submit(lambda cursor: cursor.join(*report))

    def commit(self, request: pb.CommitRequest) -> Future[Answer]:
        writer = self._job_at(request.place).cursor_writer
        commit = (request.place.step, request.seen_revision, request.by_reporter)
        return writer.submit(lambda cursor: cursor.commit(*commit))

    def _job_at(self, place: pb.Place) -> Job:
        def checked(job: Job) -> Job:
            job.check_place(place.step, place.history_hash, place.uid)
            return job

        return self._jobs.with_job(place.job_id, checked)
