"""The server's log, as lines for people or as JSON for machines."""

import json
import logging
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]


class _JsonLines(logging.Formatter):
    def __init__(self, worker: int | None) -> None:
        super().__init__()
        self._constant = {} if worker is None else {"worker": worker}

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **self._constant,
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logging(level: str, kind: LogFormat, worker: int | None) -> None:
    label = "" if worker is None else f"worker {worker} "
    text = logging.Formatter(f"%(asctime)s %(levelname)s {label}%(message)s")
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines(worker) if kind == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("mixfeed_server").setLevel(level.upper())
