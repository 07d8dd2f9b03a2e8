"""Shows a report again and again: in place on a terminal, and one after another in a pipe."""

import io
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress

from mixfeed.cli.output import is_terminal, printable
from mixfeed.errors import Unavailable

_TO_TOP, _CLEAR_SCREEN, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[2J", "\x1b[K", "\x1b[J"


def watch(report: Callable[[], bool], interval: float, is_json: bool) -> None:
    """`report` prints, and returns whether that was the last one."""
    redraws, is_first = is_terminal() and not is_json, True
    with suppress(KeyboardInterrupt):
        while True:
            try:
                with redirect_stdout(io.StringIO()) as page:
                    is_last = report()
            except Unavailable as error:
                if is_first:  # more likely a wrong address than a restart
                    raise
                print(f"mixfeed: still watching. {printable(str(error))}", file=sys.stderr)
            else:
                if redraws:
                    text = _CLEAR_SCREEN * is_first + _screen(page.getvalue())
                else:
                    text = ("" if is_first or is_json else "\n") + page.getvalue()
                print(text, end="", flush=True)
                if is_last:
                    return
                is_first = False
            time.sleep(interval)


def _screen(page: str) -> str:
    """What wrapped or scrolled would push the top of the report out of sight."""
    width, height = shutil.get_terminal_size()
    lines = page.splitlines()
    if len(lines) >= height:
        lines[max(height - 2, 1) :] = ["(a taller window shows more)"]
    return _TO_TOP + "".join(f"{line[: width - 1]}{_CLEAR_LINE}\n" for line in lines) + _CLEAR_BELOW
