"""Draws a chart with matplotlib, which only the [plot] extra installs."""

import io
import warnings

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from mixfeed.cli.charts.layers import Chart
from mixfeed.cli.output import shortened

# PGF is left out, since it runs LaTeX.
FORMATS = sorted(FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"})


def image_of(chart: Chart, format: str) -> bytes:
    figure = Figure(figsize=(10, 4.4), dpi=150, layout="constrained")
    axes = figure.subplots()
    edges = list(map(float, chart.edges))
    areas = [
        axes.stairs(layer.tops, edges, baseline=layer.bottoms, fill=True, color=layer.colour, lw=0)
        for layer in chart.layers
    ]
    ticks = chart.ticks(min(80 // (len(f"{chart.edges[-1]:,}") + 3), 11))
    shares = (0, 0.25, 0.5, 0.75, 1)
    axes.set_xticks(list(map(float, ticks)), [f"{step:,}" for step in ticks])
    axes.set_yticks(shares, [f"{share:.0%}" for share in shares])
    axes.set(xlim=(0, edges[-1]), ylim=(0, 1), xlabel="step", ylabel="share of samples")
    axes.set_title(shortened(chart.title, 80), loc="left", parse_math=False)
    if areas:
        legend = axes.legend(
            areas[::-1], ["-"] * len(areas), loc="upper left", bbox_to_anchor=(1, 1), frameon=False
        )
        # As labels, names would be taken for markup: "_a" is hidden, and "$a$" is a formula.
        for text, layer in zip(legend.get_texts(), reversed(chart.layers), strict=True):
            text.set(text=layer.label, parse_math=False)
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(image, format=format)
    return image.getvalue()
