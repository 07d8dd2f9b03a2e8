"""The mixfeed server, and its engine for use in process.

Only the names in `__all__` are public. DataBatcher needs no more than the base install.
"""

from typing import TYPE_CHECKING

from mixfeed_server.batcher.batcher import DataBatcher
from mixfeed_server.batcher.registry import DataRegistry

if TYPE_CHECKING:
    from mixfeed_server.exported import ExportedJob

__all__ = ["DataBatcher", "DataRegistry", "ExportedJob"]


def __getattr__(name: str) -> object:
    # It brings in all of the server, which DataBatcher and the worker processes do without.
    if name != "ExportedJob":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mixfeed_server.exported import ExportedJob

    return ExportedJob
