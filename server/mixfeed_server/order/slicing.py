"""Which positions of a job's global stream belong to a step and a rank."""

from dataclasses import dataclass

from mixfeed_server.order import MAX_POSITION


@dataclass(frozen=True)
class Slicing:
    offset: int
    global_batch_size: int

    @property
    def last_step(self) -> int:
        """The last step that starts at or below MAX_POSITION."""
        return (MAX_POSITION - self.offset) // self.global_batch_size

    def first_position(self, step: int) -> int:
        return self.offset + step * self.global_batch_size

    def share(self, rank: int, world_size: int) -> slice:
        """Return the rank's contiguous part of any step. `world_size` must divide the batch."""
        batch_size = self.global_batch_size // world_size
        return slice(rank * batch_size, (rank + 1) * batch_size)

    def positions(self, step: int, rank: int, world_size: int) -> range:
        whole_step = range(self.first_position(step), self.first_position(step + 1))
        return whole_step[self.share(rank, world_size)]
