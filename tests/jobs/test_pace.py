from msgspec.structs import replace

from mixfeed_server.jobs.cursor import StoredCursor
from mixfeed_server.jobs.pace import steps_per_second, with_trail


def test_the_pace_follows_the_last_minute_and_ignores_jumps():
    cursor = with_trail(StoredCursor(), StoredCursor(step=10**6, revision=1), 0)
    for now in range(1, 301):
        cursor = with_trail(
            cursor, replace(cursor, step=cursor.step + (5 if now <= 200 else 2)), now
        )
        if now in (3, 200, 300):
            assert steps_per_second(cursor, now) == (5 if now <= 200 else 2)
    assert len(cursor.trail) <= 7
    assert steps_per_second(cursor, 3600) < 0.05
