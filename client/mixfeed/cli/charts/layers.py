"""What every kind of chart shows: a few layers, and each one's share of each period."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mixfeed.cli.output import percentage, printable, shortened
from mixfeed.reports import JobPlan

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
_GREY = "#999999"
_NAME_LENGTH = 28


@dataclass(frozen=True)
class Layer:
    label: str
    colour: str
    bottoms: NDArray[np.float64]
    tops: NDArray[np.float64]
    """For each period, where the layer lies between 0 and 1."""


@dataclass(frozen=True)
class Chart:
    """Its texts are escaped already."""

    title: str
    edges: tuple[int, ...]
    layers: tuple[Layer, ...]
    """From the bottom up."""

    def ticks(self, most: int) -> range:
        """Return round steps for the axis."""
        spacings = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
        spacing = next(each for each in spacings if self.edges[-1] < each * max(most, 1))
        return range(0, self.edges[-1] + 1, spacing)


def chart_of(plan: JobPlan, title: str) -> Chart:
    served = [each for each in plan.datasets if each.samples]
    if not served:
        return Chart(printable(title), (0, 1), ())
    counts = np.array([each.samples_by_period for each in served], np.float64)
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    # By their peaks, so that a dataset that rules only a short last stage is not folded away.
    ranked = np.argsort(-shares.max(axis=1), kind="stable").tolist()
    kept, folded = ranked[: len(_COLOURS)], ranked[len(_COLOURS) :]
    kept.sort(key=lambda number: -served[number].samples)
    groups = [([number], colour) for number, colour in zip(kept, _COLOURS, strict=False)]
    layers, bottoms = [], np.zeros(shares.shape[1])
    for numbers, colour in groups + [(folded, _GREY)] * bool(folded):
        name = f"{len(numbers):,} others" if numbers[1:] else served[numbers[0]].name
        share = percentage(sum(served[number].share for number in numbers))
        tops = bottoms + shares[numbers].sum(axis=0)
        layers.append(Layer(f"{shortened(name, _NAME_LENGTH)} {share}", colour, bottoms, tops))
        bottoms = tops
    return Chart(printable(title), plan.period_edges, tuple(layers))
