"""Arrow IPC files (Feather 2) and streams, which Hugging Face datasets are saved as.

In a file, a Cut is the number of the batch that follows it. In a stream, it is a byte offset.
"""

import io
import struct
from collections.abc import Iterator
from typing import Any

from mixfeed_server.formats import arrow_rows
from mixfeed_server.formats.interface import Cut, Options
from mixfeed_server.formats.source import Source

SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")

_FILE_MAGIC = b"ARROW1\0\0"
_MESSAGE_MARK = b"\xff\xff\xff\xff"
_SCHEMA_MESSAGE = 1
_BLOCK = struct.Struct("<qi4xq")  # a message's offset, and the lengths of its metadata and body
_LONGEST_PADDING = 64  # with the end-of-stream marker; a batch takes more


def recognise(source: Source) -> bool:
    return source.head.startswith(_FILE_MAGIC) or _starts_with_schema(source)


def read(source: Source, options: Options, start: int, stop: int | None) -> Iterator[object]:
    guard = arrow_rows.Guard(source, "Arrow")
    if source.head.startswith(_FILE_MAGIC):
        return _read_file(guard, options, start, stop)
    if source.head.startswith(_MESSAGE_MARK):
        return _read_stream(guard, options, start, stop)
    raise source.error("does not start as an Arrow IPC file or stream does.")


def _starts_with_schema(source: Source) -> bool:
    """A stream has no magic, so look into the FlatBuffers table of its first message."""

    def number(code: str, offset: int) -> int:
        size = struct.calcsize(code)
        in_head = source.compression or 0 <= offset <= len(source.head) - size
        data = source.head[offset : offset + size] if in_head else source.read(offset, size)
        return int(struct.unpack(code, data)[0])

    if not source.head.startswith(_MESSAGE_MARK):
        return False
    try:
        end, table = 8 + number("<i", 4), 8 + number("<I", 8)
        if end % 8 or table >= end:
            return False
        layout = table - number("<i", table)
        if not 8 <= layout < end:
            return False
        kind = number("<H", layout + 6)
        return kind > 0 and number("B", table + kind) == _SCHEMA_MESSAGE
    except struct.error:
        return False


def _without_threads() -> Any:
    from pyarrow import ipc

    return ipc.IpcReadOptions(use_threads=False)


def _read_file(
    guard: arrow_rows.Guard, options: Options, start: int, stop: int | None
) -> Iterator[object]:
    from pyarrow import ipc

    with guard.at("the footer"):
        reader = ipc.open_file(guard.source.open(), options=_without_threads())
        arrow_rows.kept_columns(reader.schema, ())
        _check_footer_covers_file(guard.source)
    for number in range(reader.num_record_batches)[start:stop]:
        if number > start:
            yield Cut(number)
        with guard.at(f"batch {number}"):
            yield from arrow_rows.rows(reader.get_batch(number), options.columns)


def _check_footer_covers_file(source: Source) -> None:
    """pyarrow ignores batches that the footer leaves out, as after `cat a.arrow b.arrow`."""
    length = int.from_bytes(source.read(source.size - 10, 4), "little")
    start = source.size - 10 - length
    ends = [sum(block) for block in _blocks(source.read(start, length))]
    if (schema := source.head.find(_MESSAGE_MARK, 0, _LONGEST_PADDING + 4)) > 0:
        ends.append(schema + 8 + struct.unpack_from("<i", source.head, schema + 4)[0])
    if ends and start - max(ends) > _LONGEST_PADDING:
        raise ValueError(f"it does not account for bytes {max(ends)} to {start}")


def _blocks(footer: bytes) -> Iterator[tuple[int, ...]]:
    """Yield the entries for dictionaries and batches, the table's third and fourth fields."""

    def number(code: str, offset: int) -> int:
        return int(struct.unpack_from(code, footer, offset)[0])

    table = number("<I", 0)
    layout = table - number("<i", table)
    for slot in (8, 10):
        if slot < number("<H", layout) and (field := number("<H", layout + slot)):
            first = table + field + number("<I", table + field) + 4
            yield from _BLOCK.iter_unpack(footer[first:][: number("<I", first - 4) * _BLOCK.size])


def _read_stream(
    guard: arrow_rows.Guard, options: Options, start: int, stop: int | None
) -> Iterator[object]:
    from pyarrow import ipc

    with guard.at("the schema"):
        stream = _Stream(guard.source)
        reader = ipc.open_stream(stream, options=_without_threads())
        arrow_rows.kept_columns(reader.schema, ())
        # A batch with dictionaries needs messages that may lie anywhere before it.
        can_cut = not any(arrow_rows.has_dictionary(field.type) for field in reader.schema)
    first = start or stream.position
    if start or stop is not None:
        stream.go_to(first, stop)
    while (place := stream.position) != stop:
        with guard.at(f"the batch at byte {place}"):
            batch = next(reader, None)
            if batch is None:
                break
            if can_cut and place > first:
                yield Cut(place)
            yield from arrow_rows.rows(batch, options.columns)
    if stop is None and stream.position < guard.source.size:
        raise guard.source.error(f"has data after the stream's end at byte {stream.position}.")


class _Stream(io.RawIOBase):
    """Fails at the end of the bytes, which pyarrow would take for the end of the stream."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.go_to(0, None)

    def go_to(self, start: int, stop: int | None) -> None:
        self._file, self.position = self._source.stream(start, stop), start
        self._end = self._source.size if stop is None else stop

    def readable(self) -> bool:
        return True

    def read(self, count: int = -1) -> bytes:
        # Checked first, so that a corrupt length allocates nothing.
        data = self._file.read(count) if 0 <= count <= self._end - self.position else b""
        if len(data) != count:
            raise EOFError(f"it is cut short at byte {self._end}, with no end-of-stream marker")
        self.position += count
        return data
