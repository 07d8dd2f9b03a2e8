"""Writes a chart in the format that the file's name asks for."""

from collections.abc import Callable
from pathlib import Path

from mixfeed import checks
from mixfeed.cli.charts.layers import Chart
from mixfeed.cli.charts.svg import svg_of
from mixfeed.errors import InvalidArgument
from mixfeed.export_file import write_file


def chart_writer(path: str) -> Callable[[Chart], None]:
    """Raise now if the format cannot be written, before any work is done."""
    format = Path(checks.path("chart", path)).suffix.lower().removeprefix(".")
    if format == "svg":
        return lambda chart: write_file(path, svg_of(chart))
    try:
        from mixfeed.cli.charts.plot import FORMATS, image_of
    except ImportError:
        raise InvalidArgument(
            f"--chart {path!r} needs matplotlib. Install mixfeed with its [plot] extra, or name "
            "an .svg file, which needs nothing."
        ) from None
    if format not in FORMATS:
        raise InvalidArgument(
            f"--chart {path!r} names no image format. End it with .svg, .png or .pdf."
        )
    return lambda chart: write_file(path, image_of(chart, format))
