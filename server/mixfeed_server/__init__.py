"""The mixfeed server, and its engine as an in-process batcher.

Only the names in `__all__` are public. They need no more than the base install.
"""

from mixfeed_server.batcher.batcher import DataBatcher
from mixfeed_server.batcher.registry import DataRegistry

__all__ = ["DataBatcher", "DataRegistry"]
