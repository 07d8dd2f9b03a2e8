"""File formats, one module each. The names in `__all__` are what a plug-in format builds on."""

from mixfeed_server.formats.interface import BadRow, Cut, Format, Options
from mixfeed_server.formats.source import Source

__all__ = ["BadRow", "Cut", "Format", "Options", "Source"]
