"""Writes many ranks' changes to a cursor at once, so the store's load does not grow with ranks."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from mixfeed_server.jobs.cursor import Answer, Cursor, StoredCursor
from mixfeed_server.jobs.pace import with_trail
from mixfeed_server.jobs.stored import CURSOR, JobSpace

Change = Callable[[Cursor], Answer]

# Between writes, for changes to gather: if one is waited for, and if none is.
_SHORT_PAUSE_SECONDS, _LONG_PAUSE_SECONDS = 0.02, 0.5


class CursorWriter:
    def __init__(self, space: JobSpace) -> None:
        self._space = space
        self._lock, self._is_urgent = threading.Lock(), threading.Event()
        self._waiting: list[tuple[Change, Future[Answer]]] = []
        self._is_writing = False

    def submit(self, change: Change, can_wait: bool = False) -> Future[Answer]:
        """The future is done when the change is in the store."""
        future: Future[Answer] = Future()
        with self._lock:
            self._waiting.append((change, future))
            if not can_wait:
                self._is_urgent.set()
            if not self._is_writing:
                threading.Thread(target=self._write_all, name="cursor-writer", daemon=True).start()
                self._is_writing = True
        return future

    def _write_all(self) -> None:
        while True:
            self._is_urgent.wait(_LONG_PAUSE_SECONDS - _SHORT_PAUSE_SECONDS)
            with self._lock:
                waiting, self._waiting = self._waiting, []
                self._is_writing = bool(waiting)
                self._is_urgent.clear()
            if not waiting:
                return
            waiting = [each for each in waiting if each[1].set_running_or_notify_cancel()]
            try:
                answers = self._write([change for change, _ in waiting])
            except Exception as error:
                for _, future in waiting:
                    future.set_exception(error)
            else:
                for (_, future), answer in zip(waiting, answers, strict=True):
                    future.set_result(answer)
            time.sleep(_SHORT_PAUSE_SECONDS)

    def _write(self, changes: list[Change]) -> list[Answer]:
        while True:
            before, raw = self._space.read(CURSOR, StoredCursor)
            cursor = Cursor(before)
            answers = [change(cursor) for change in changes]
            after = with_trail(before, cursor.stored(), time.time())
            if after == before or self._space.swap(CURSOR, raw, {CURSOR: after}):
                return answers
