"""Checks that batches can be shared among ranks, and can be sent."""

from mixfeed import checks
from mixfeed.errors import InvalidArgument
from mixfeed_server.jobs.course import Course

MAX_BATCH_BYTES = 2**30  # a protobuf message cannot pass 2 GiB


def check_divides(job_id: str, total: int, world_size: int, step: int | None = None) -> None:
    if total % checks.integer("world_size", world_size, 1):
        below = next(n for n in range(min(world_size, total), 0, -1) if total % n == 0)
        above = next((n for n in range(world_size, total + 1) if total % n == 0), None)
        raise InvalidArgument(
            f"world_size={world_size} does not divide global_batch_size={total} of job "
            f"{job_id!r}{'' if step is None else f' at step {step}'}. "
            f"Nearest sizes that do: {below}{f', {above}' if above else ''}."
        )


def check_all(job_id: str, course: Course, steps: range, world_size: int) -> None:
    """Check that this many ranks can train each of the steps."""
    sizes = course.global_batch_sizes(steps.start, steps.stop)
    for size, first in sorted(sizes.items(), key=lambda item: item[1]):
        check_divides(job_id, size, world_size, first if course.changes else None)
    check_batch_bytes(course.sample_bytes(sizes[max(sizes)]) * max(sizes) // world_size)


def check_some_step(job_id: str, course: Course, step: int, world_size: int) -> None:
    """A run may yet load a state from anywhere, so any of the job's batch sizes will do."""
    checks.integer("world_size", world_size, 1)
    if all(size % world_size for size in course.global_batch_sizes()):
        check_divides(job_id, course.global_batch_size(step), world_size)


def check_batch_bytes(byte_count: int) -> int:
    if byte_count > MAX_BATCH_BYTES:
        raise InvalidArgument(
            f"One rank's batch would take {byte_count:,} bytes, and the most is "
            f"{MAX_BATCH_BYTES:,}. Use a larger world_size, or a smaller batch."
        )
    return byte_count
