"""The service on gRPC's event loop. Whatever can block runs in a thread pool, so an idle stream
holds no thread and a slow read stalls no other job."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing
from typing import Any, TypeVar

from mixfeed import export_file
from mixfeed.errors import Unavailable
from mixfeed_proto.v1 import mixfeed_pb2 as pb
from mixfeed_server.datasets.library import Library
from mixfeed_server.jobs.cursor import Answer
from mixfeed_server.jobs.directory import Directory
from mixfeed_server.jobs.serving import Feed
from mixfeed_server.rpc import messages
from mixfeed_server.rpc.batch_encoding import encode_stream_response
from mixfeed_server.rpc.calls import Calls
from mixfeed_server.rpc.job_calls import JobCalls
from mixfeed_server.rpc.registrations import Registrations
from mixfeed_server.rpc.status import Context, errors_as_status, send

_Request = TypeVar("_Request")
_Handler = Callable[[_Request, Context], Awaitable[Any]]


class _Window:
    """How far one stream's client has asked."""

    def __init__(self, until_step: int) -> None:
        self.until_step = until_step
        self.is_final = False
        self.changed = asyncio.Event()

    async def follow(self, requests: AsyncIterator[pb.StreamBatchesRequest]) -> None:
        try:
            async for request in requests:
                self.until_step = max(self.until_step, request.until_step)
                self.changed.set()
        finally:
            self.is_final = True
            self.changed.set()


class Service:
    """Has one attribute or method for each RPC, under the RPC's name."""

    def __init__(self, library: Library, jobs: Directory) -> None:
        self._jobs = jobs
        self._pool = ThreadPoolExecutor(32, "call")
        self._registration_pool = ThreadPoolExecutor(4, "registration")
        self._draining = asyncio.Event()
        self._windows: set[_Window] = set()
        self._registrations = Registrations(library, self._registration_pool, self._draining)

        calls = Calls(library.catalog, jobs)
        self.GetDataset = self._unary(calls.get_dataset)
        self.ListDatasets = self._unary(calls.list_datasets)
        self.RemoveDataset = self._unary(calls.remove_dataset)
        self.GetBatch = self._unary(calls.get_batch)
        self.OpenLoader = self._unary(calls.open_loader)
        self.ReportProgress = self._cursor_write(calls.report_progress)
        self.Commit = self._cursor_write(calls.commit)

        job_calls = self._job_calls = JobCalls(jobs)
        self.CreateJob = self._unary(job_calls.create_job)
        self.GetJob = self._unary(job_calls.get_job)
        self.ListJobs = self._unary(job_calls.list_jobs)
        self.DeleteJob = self._unary(job_calls.delete_job)
        self.EditJob = self._unary(job_calls.edit_job)
        self.WithdrawEdit = self._unary(job_calls.withdraw_edit)
        self.ForkJob = self._unary(job_calls.fork_job)
        self.GetJobHistory = self._unary(job_calls.get_job_history)
        self.GetJobStatus = self._unary(job_calls.get_job_status)
        self.PlanJob = self._unary(job_calls.plan_job)
        self.TraceBatch = self._unary(job_calls.trace_batch)
        self.FindSample = self._unary(job_calls.find_sample)

    async def ExportJob(self, request: pb.GetJobRequest, context: Context) -> None:
        async with errors_as_status(context):
            data = await self._run(self._job_calls.export_job, request.job_id)
            export_file.check_size(len(data))
            for piece in export_file.pieces(data):
                await send(context, pb.ExportJobResponse(piece=piece))

    async def ImportJob(
        self, requests: AsyncIterator[pb.ImportJobRequest], context: Context
    ) -> Any:
        async with errors_as_status(context):
            first = await anext(requests, pb.ImportJobRequest())
            data = bytearray(first.piece)
            async for request in requests:
                data += request.piece
                export_file.check_size(len(data))
            return await self._run(self._job_calls.import_job, data, first.job_id, first.relocate)

    async def AddDataset(self, request: pb.AddDatasetRequest, context: Context) -> None:
        async with errors_as_status(context), aclosing(self._registrations.watch(request)) as news:
            async for response in news:
                await send(context, response)

    async def StreamBatches(
        self, requests: AsyncIterator[pb.StreamBatchesRequest], context: Context
    ) -> None:
        async with errors_as_status(context):
            if (first := await anext(requests, None)) is None:
                return
            start, window = first.start, _Window(first.until_step)
            feed = Feed(
                first.rank, first.world_size, start.step, start.history_hash, start.identity
            )
            follower = asyncio.create_task(window.follow(requests))
            self._windows.add(window)
            try:
                while await self._is_wanted(feed.step, window):
                    response = await self._run(self._read, start.job_id, feed, window.until_step)
                    await send(context, response)
            finally:
                self._windows.remove(window)
                follower.cancel()

    def drain(self) -> None:
        """End each stream after its present message. Its client resumes on the next server."""
        self._draining.set()
        for window in self._windows:
            window.changed.set()

    def close(self) -> None:
        for pool in (self._pool, self._registration_pool):
            pool.shutdown(wait=False, cancel_futures=True)

    async def _is_wanted(self, step: int, window: _Window) -> bool:
        while not self._draining.is_set():
            if step < window.until_step or window.is_final:
                return step < window.until_step
            window.changed.clear()
            await window.changed.wait()
        raise Unavailable("The server is stopping.")

    def _read(self, job_id: str, feed: Feed, until_step: int) -> bytes:
        batches = self._jobs.with_job(job_id, lambda job: feed.next_batches(job, until_step))
        return encode_stream_response(batches)

    def _run(self, function: Callable[..., Any], *arguments: object) -> Awaitable[Any]:
        return asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)

    def _unary(self, call: Callable[[_Request], object]) -> _Handler[_Request]:
        async def handle(request: _Request, context: Context) -> Any:
            async with errors_as_status(context):
                return await self._run(call, request)

        return handle

    def _cursor_write(self, call: Callable[[_Request], Future[Answer]]) -> _Handler[_Request]:
        async def handle(request: _Request, context: Context) -> Any:
            async with errors_as_status(context):
                written = await self._run(call, request)
                return messages.cursor_message(await asyncio.wrap_future(written))

        return handle
