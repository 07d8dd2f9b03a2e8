"""Keeps a short trail of where the cursor was when, so that any server can tell a run's pace."""

from msgspec.structs import replace

from mixfeed_server.jobs.cursor import StoredCursor

_SPACING_SECONDS, _KEPT_SECONDS = 10, 60


def with_trail(before: StoredCursor, after: StoredCursor, now: float) -> StoredCursor:
    trail = before.trail
    if after.revision != before.revision or not trail:
        trail = ((now, after.step),)  # a launch or a commit may jump
    elif after.step != before.step and now - trail[-1][0] >= _SPACING_SECONDS:
        recent = [point for point in trail if now - point[0] <= _KEPT_SECONDS]
        trail = (*(recent or trail[-1:]), (now, after.step))
    return replace(after, trail=trail)


def steps_per_second(cursor: StoredCursor, now: float) -> float:
    """It is measured up to now, so it sinks when the run stalls."""
    then, step = cursor.trail[0] if cursor.trail else (now, cursor.step)
    return (cursor.step - step) / (now - then) if now > then else 0.0
