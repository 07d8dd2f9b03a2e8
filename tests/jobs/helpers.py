import uuid

from mixfeed.batch import read_batch
from mixfeed.job_requests import change_message, spec_message
from mixfeed_server.jobs import editing, founding
from mixfeed_server.jobs.serving import one_batch
from mixfeed_server.rpc.batch_encoding import encode_batch
from mixfeed_server.rpc.messages import change_request, job_request


def create(jobs, job_id="job", **options):
    spec = spec_message({"weights": {"a": 2, "b": 1}, "global_batch_size": 4} | options)
    return founding.create(jobs, job_id, job_request(spec))


def edit(jobs, job_id="job", request_id=None, **options):
    request = change_request(change_message("edit", options))
    return editing.edit(jobs.fresh(job_id), request, request_id or uuid.uuid4().hex)


def batch(jobs, step, peek=False, job_id="job"):
    batches = jobs.with_job(job_id, lambda job: one_batch(job, step, 0, 1, peek))
    return read_batch(encode_batch(batches))


def samples(*arguments, **options):
    return [tuple(each.values()) for each in batch(*arguments, **options).records()]


class Interrupted:
    """A store in which something else happens just before the first write to some spaces."""

    def __init__(self, store, interruption, prefix="catalog"):
        self.store, self.interruptions, self.prefix = store, [interruption], prefix

    def __getattr__(self, name):
        return getattr(self.store, name)

    def swap(self, space, expected, changes):
        if space.startswith(self.prefix) and self.interruptions:
            self.interruptions.pop()()
        return self.store.swap(space, expected, changes)
