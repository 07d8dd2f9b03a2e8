"""The steps that forks have left out.

Weights and batch sizes are laid out over *stream steps*, which count the skipped steps too. So
nothing moves in the stream when a fork skips; only the job's own steps are numbered anew.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from mixfeed_server.order import ENDLESS


@dataclass(frozen=True)
class Skips:
    gaps: tuple[tuple[int, int], ...] = ()
    """The start and stop of each, in stream steps: ascending, and with kept steps between."""

    def skip(self, step: int, count: int) -> "Skips":
        """Also leave out `count` of the job's steps."""
        if not count:
            return self
        start = self.stream_step(step - 1) + 1 if step else 0
        stop = self.stream_step(step + count)
        others = [gap for gap in self.gaps if not start <= gap[0] < stop]
        return Skips(tuple(sorted([*others, (start, stop)])))

    def stream_step(self, step: int) -> int:
        for start, stop in self.gaps:
            if start <= step:
                step += stop - start
        return step

    def job_step(self, stream_step: int) -> int:
        """Return the job's step there or, for one that is skipped, the next."""
        return stream_step - sum(
            min(stop, stream_step) - start for start, stop in self.before(stream_step)
        )

    def before(self, stream_step: int) -> list[tuple[int, int]]:
        return [gap for gap in self.gaps if gap[0] < stream_step]

    def kept(self, stream_steps: range) -> Iterator[range]:
        """Yield the runs that remain of these stream steps."""
        edges = [0, *(edge for gap in self.gaps for edge in gap), ENDLESS]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            if run := range(max(start, stream_steps.start), min(stop, stream_steps.stop)):
                yield run
