"""Draws a chart in characters. Each layer has its own, so colour is only a help."""

import bisect
import os
import shutil
import sys

from mixfeed.cli.charts.layers import Chart
from mixfeed.cli.output import is_terminal

_BLOCKS, _ASCII = "█░▓+▒o=·", "#:%+@o=."
_AXES, _ASCII_AXES = "│└─┬", "|+-+"
_ROWS, _MARGIN = 12, 5
_SCALE = {0: "100%", _ROWS // 2: "50%", _ROWS - 1: "0%"}


def print_chart(chart: Chart) -> None:
    symbols, axes = (_BLOCKS, _AXES) if _can_print(_BLOCKS + _AXES) else (_ASCII, _ASCII_AXES)
    upright, corner, level, tick = list(axes)
    marks = [_painted(s, layer.colour) for s, layer in zip(symbols, chart.layers, strict=False)]
    width = max(min(shutil.get_terminal_size().columns - _MARGIN - 2, 120), 20)
    steps = chart.edges[-1]
    middles = ((2 * column + 1) * steps // (2 * width) for column in range(width))
    periods = [bisect.bisect_right(chart.edges, step) - 1 for step in middles]
    tops = [[layer.tops[period] for layer in chart.layers] for period in periods]
    for row in range(_ROWS):
        height = 1 - (row + 0.5) / _ROWS
        cells = ([*marks, " "][bisect.bisect_left(column, height)] for column in tops)
        print(f"{_SCALE.get(row, ''):>{_MARGIN - 1}} {upright}{''.join(cells)}")

    axis, labels = [level] * width, ""
    for step in chart.ticks(width // (len(f"{steps:,}") + 5)):
        column, label = min(step * width // steps, width - 1), f"{step:,}"
        start = min(column, width - len(label))
        if start > len(labels) or not labels:
            axis[column], labels = tick, labels.ljust(start) + label
    print(f"{'':{_MARGIN}}{corner}{''.join(axis)}")
    print(f"{'step':<{_MARGIN}} {labels}")
    for mark, layer in reversed(list(zip(marks, chart.layers, strict=True))):
        print(f"{'':{_MARGIN}} {mark * 2} {layer.label}")


def _can_print(text: str) -> bool:
    try:
        text.encode(sys.stdout.encoding or "ascii")
    except UnicodeEncodeError:
        return False
    return True


def _painted(symbol: str, colour: str) -> str:
    if os.environ.get("NO_COLOR") or not is_terminal():
        return symbol
    # The nearest of the 256 colours, which more terminals have than true colour.
    red, green, blue = (max(round((part - 55) / 40), 0) for part in bytes.fromhex(colour[1:]))
    return f"\x1b[38;5;{16 + 36 * red + 6 * green + blue}m{symbol}\x1b[0m"
