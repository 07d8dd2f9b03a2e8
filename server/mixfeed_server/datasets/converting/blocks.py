"""Cuts a file of rows into blocks the first time, and builds the same blocks again later."""

from collections.abc import Callable, Iterator

import numpy as np

from mixfeed_server.datasets.converting.journal import Journal
from mixfeed_server.datasets.converting.packing import (
    Packed,
    pack_documents,
    pack_records,
)
from mixfeed_server.datasets.converting.rows import DEFAULT_TOKEN_TYPE, RowFilter, Rows
from mixfeed_server.datasets.converting.tasks import Build, Payload, Scan, Task
from mixfeed_server.datasets.converting.tokenizing import Encoder
from mixfeed_server.datasets.description import Block
from mixfeed_server.formats.interface import Cut
from mixfeed_server.formats.registry import record_formats
from mixfeed_server.formats.source import Source


class Converter:
    """Reads one file for one task, and hands each block to `emit`."""

    def __init__(
        self,
        task: Task,
        source: Source,
        encoder: Encoder | None,
        emit: Callable[[Payload], None],
    ) -> None:
        self._task, self._source = task, source
        self._encoder, self._emit = encoder, emit
        self.filter = RowFilter(source, task.options)
        self.has_records_in_place = False
        self._items: list[bytes] = []
        self._starts: list[int] = []

        name = task.tokenizer.dtype if task.tokenizer else task.options.dtype or DEFAULT_TOKEN_TYPE
        self.dtype = np.dtype(name).newbyteorder("<").str if task.options.field else ""

    def scan(self, task: Scan, format_name: str) -> list[Block]:
        """A block ends at a Cut if it can. Where Cuts are far apart, a run has several."""
        journal = Journal(task.journal) if task.tokenizer else None
        blocks: list[Block] = []
        start = run_bytes = block_bytes = 0

        def close_block() -> None:
            if count := len(self._items):
                in_place = self.has_records_in_place and task.path.startswith("/")
                packed = self._take(len(blocks), count, in_place, journal)
                blocks.append(Block(start, count, packed.size, packed.byte_count, packed.digest))

        for item in self._read(format_name, 0, None):
            if isinstance(item, Rows):
                added = sum(map(len, item.items))
                run_bytes, block_bytes = run_bytes + added, block_bytes + added
                if block_bytes >= 2 * task.block_bytes:
                    close_block()
                    block_bytes = 0
            elif run_bytes >= 0.9 * task.block_bytes:
                close_block()
                start, run_bytes, block_bytes = item.place, 0, 0
        close_block()
        return blocks

    def build(self, task: Build) -> None:
        items = self._read(task.format, task.blocks[0].start, task.stop)
        for number, block in enumerate(task.blocks):
            while len(self._items) < block.rows:
                if next(items, None) is None:
                    raise self._source.error("has fewer rows than it had.")
            if number >= task.first_wanted:
                self._take(number, block.rows, task.in_place, None)
            else:
                del self._items[: block.rows], self._starts[: block.rows]

    def _read(self, format_name: str, start: int, stop: int | None) -> Iterator[Rows | Cut]:
        """Yield what the format finds, once the rows are among those waiting to be packed."""
        if (reader := record_formats().get(format_name)) is None:
            raise self._source.error(f"needs the format {format_name!r}, which is not installed.")
        for item in self.filter.apply(reader.read(self._source, self._task.options, start, stop)):
            if isinstance(item, Rows):
                self._items += item.items
                self._starts += item.starts or []
                self.has_records_in_place = item.starts is not None
            yield item

    def _take(self, number: int, count: int, in_place: bool, journal: Journal | None) -> Packed:
        items, starts = self._items[:count], self._starts[:count]
        del self._items[:count], self._starts[:count]

        def pack() -> Packed:
            packed = self._pack(items, starts if in_place else None)
            data = packed.data or b""
            self._emit(Payload(digest=packed.digest, number=number, in_place=in_place, data=data))
            return packed

        return journal.recall_or(items, pack) if journal else pack()

    def _pack(self, items: list[bytes], starts: list[int] | None) -> Packed:
        if not self.dtype:
            return pack_records(items, starts)
        if self._encoder and (tokenizer := self._task.tokenizer):
            items = self._encoder.encode(items, tokenizer.end_of_document, self.dtype)
        return pack_documents(items, self.dtype)
