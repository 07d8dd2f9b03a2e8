"""WebDataset shards: tar files in which adjacent members with one key make a sample.

tarfile only parses each header. Its own walk takes a damaged or missing header for the end of the
archive, and drops a long name that it cannot parse, all without a word.
"""

import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass

from mixfeed_server.formats.interface import BadRow, Cut, Options
from mixfeed_server.formats.source import Source

SUFFIXES = (".tar", ".tgz")

_KEY = "__key__"
_BLOCK_BYTES = tarfile.BLOCKSIZE
_PIECE_BYTES = 2**22
_LONGEST_EXTENDED_HEADER = 2**24
# Writers pad to a whole record, usually of 10 KiB. Far more zeros are a download's unfilled end.
_LONGEST_END = 2**20 + 2 * _BLOCK_BYTES

_REGULAR = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
_PAX = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE)
_EXTENDED = (*_PAX, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_IRREGULAR = {
    tarfile.SYMTYPE: "a symbolic link (pack it again with tar --dereference)",
    tarfile.LNKTYPE: "a hard link (pack it again with tar --hard-dereference)",
    tarfile.GNUTYPE_SPARSE: "a sparse file (pack it again without --sparse)",
}
_PAX_RECORD_START = re.compile(rb"(\d{1,10}) ([^=\n]+)=")
_METADATA = re.compile(r"(\./)?__[^/]*__(/.*)?|.*/__[^/.]*__", re.DOTALL)


def recognise(source: Source) -> bool:
    try:
        _parse_header(source.head[:_BLOCK_BYTES])
    except tarfile.HeaderError:
        return False
    return True


def read(source: Source, options: Options, start: int, stop: int | None) -> Iterator[object]:
    sample: dict[str, object] = {}
    strays: list[BadRow] = []  # they wait for the sample before them, so rows count in order
    for member in _Archive(source, start, stop).members():
        key, extension = _key_and_extension(member.name)
        if not extension:
            stray = BadRow(f"member {member} has no extension, so it belongs to no sample")
            if sample:
                strays.append(stray)
            else:
                yield stray
            continue
        if sample and sample[_KEY] != key:
            yield from (sample, *strays)
            sample, strays = {}, []
            if not source.compression:
                yield Cut(member.offset)
        sample.setdefault(_KEY, key)
        if extension in sample:
            raise source.error(f"has {extension!r} twice in sample {key!r}: member {member}.")
        sample[extension] = member.contents
    if sample:
        yield from (sample, *strays)


def _key_and_extension(name: str) -> tuple[str, str]:
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    return folder + slash + stem, extension.lower()  # the library gives lower case too


def _is_passed_over(name: str) -> bool:
    return name.rpartition("/")[2].startswith(".") or bool(_METADATA.fullmatch(name))


def _parse_header(block: bytes, has_long_name: bool = False) -> tarfile.TarInfo:
    header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    if header.size < 0:
        raise tarfile.HeaderError("negative size")
    if (header.size or has_long_name) and block[156:157] == tarfile.AREGTYPE:
        header.type = tarfile.REGTYPE  # not a folder, even if a long name is cut off at a slash
    return header


def _parse_extended(kind: bytes, data: bytes) -> dict[bytes, bytes]:
    if kind not in _PAX:
        return {b"path": data.partition(b"\0")[0]} if kind == tarfile.GNUTYPE_LONGNAME else {}
    records, at = {}, 0
    while at < len(data):
        match = _PAX_RECORD_START.match(data, at)
        end = at + int(match[1]) if match else 0
        if not match or end <= match.end() or data[end - 1 : end] != b"\n":
            raise tarfile.HeaderError("malformed PAX record")
        records[match[2]], at = data[match.end() : end - 1], end
    if kind == tarfile.XGLTYPE and (b"path" in records or b"size" in records):
        raise tarfile.HeaderError("one name or size for all members")
    return {} if kind == tarfile.XGLTYPE else records


def _apply_extended(header: tarfile.TarInfo, records: dict[bytes, bytes]) -> None:
    if path := records.get(b"path"):
        header.name = path.decode("utf-8", "surrogateescape")
    if size := records.get(b"size"):
        if not size.isdigit() or len(size) > 20:
            raise tarfile.HeaderError("malformed PAX size")
        header.size = int(size)
    if any(keyword.startswith(b"GNU.sparse.") for keyword in records):
        header.type = tarfile.GNUTYPE_SPARSE


@dataclass(frozen=True)
class _Member:
    name: str
    offset: int
    contents: bytes

    def __str__(self) -> str:
        return f"{self.name!r} at byte {self.offset:,}"


class _Archive:
    """Walks forward through a tar. Offsets count the bytes after decompression."""

    def __init__(self, source: Source, start: int, stop: int | None) -> None:
        self._source, self._position, self._stop = source, start, stop
        self._stream = source.stream(start, stop)

    def members(self) -> Iterator[_Member]:
        while (offset := self._position) != self._stop:
            try:
                header = self._next_header()
            except tarfile.HeaderError as cause:
                problem = f"has a damaged tar header at byte {offset:,}: {cause}."
                raise self._source.error(problem) from None
            if header is None:
                self._check_end(offset)
                return
            if header.isdir():
                continue
            if _is_passed_over(header.name):
                for _ in self._pieces(header):
                    pass
            else:
                self._check_regular(header, offset)
                yield _Member(header.name, offset, b"".join(self._pieces(header)))

    def _next_header(self) -> tarfile.TarInfo | None:
        """Return the header with any long name or size applied, or None at a block of zeros."""
        records: dict[bytes, bytes] = {}
        while any(block := self._take(_BLOCK_BYTES, "before the tar's end marker")):
            header = _parse_header(block, has_long_name=b"path" in records)
            if header.type not in _EXTENDED:
                _apply_extended(header, records)
                return header
            if header.size > _LONGEST_EXTENDED_HEADER:
                raise tarfile.HeaderError(f"an extended header of {header.size:,} bytes")
            records |= _parse_extended(header.type, b"".join(self._pieces(header)))
        if records:
            raise tarfile.HeaderError("an extended header without its member")
        return None

    def _check_regular(self, header: tarfile.TarInfo, offset: int) -> None:
        if header.type not in _REGULAR:
            kind = _IRREGULAR.get(header.type, "not a regular file")
            raise self._source.error(
                f"has a member {header.name!r} at byte {offset:,} that is {kind}."
            )

    def _check_end(self, offset: int) -> None:
        """Read to the very end, which is also where a compressed stream has its checksum."""
        rest = self._take(_BLOCK_BYTES, "in the tar's end marker") + self._stream.read(_LONGEST_END)
        # Joined tars cannot be told from one in which members were overwritten with zeros.
        if rest.strip(b"\0"):
            raise self._source.error(
                f"has data after the tar's end marker at byte {offset:,}: it is damaged, or it is "
                "several tars joined. Keep tars as separate files."
            )
        if len(rest) > _LONGEST_END:
            raise self._source.error(
                f"has over 1 MiB of zeros from byte {offset:,}, too many for a tar's end marker: "
                "it may be an unfinished copy."
            )

    def _pieces(self, header: tarfile.TarInfo) -> Iterator[bytes]:
        # The size is only a claim, so memory is not set aside for all of it at once.
        where = f"in member {header.name!r}"
        for at in range(0, header.size, _PIECE_BYTES):
            yield self._take(min(_PIECE_BYTES, header.size - at), where)
        self._take(-header.size % _BLOCK_BYTES, where)

    def _take(self, count: int, where: str) -> bytes:
        data = self._stream.read(count)
        self._position += len(data)
        if len(data) < count:
            raise self._source.error(f"is cut short at byte {self._position:,}, {where}.")
        return data
