"""Reads a file through one format, and holds the format to its contract on the way."""

import itertools

from mixfeed.records import decode_record, record_encoder
from mixfeed_server.formats import BadRow, Cut, Options, Source
from mixfeed_server.formats.interface import JsonRows, OnLines


def source_of(saved, name):
    return Source(name, len(saved), lambda offset, count: saved[offset : offset + count])


def read(format, saved, name="file", /, **options):
    """Return the rows as a trainer gets them, with any BadRows among them."""

    def part(start, stop):
        records, cuts, encode = [], [], record_encoder()
        for item in format.read(source_of(saved, name), Options(**options), start, stop):
            if isinstance(item, Cut):
                cuts.append(item.place)
            elif isinstance(item, JsonRows):
                records += item.records
            elif isinstance(item, OnLines):
                records.append(encode(item.row))
            else:
                records.append(item if isinstance(item, BadRow) else encode(item))
        return records, cuts

    def good(records):
        return [record for record in records if not isinstance(record, BadRow)]

    whole, cuts = part(0, None)
    assert cuts == sorted(set(cuts))
    parts = (part(*edges)[0] for edges in itertools.pairwise([0, *cuts, None]))
    assert good(itertools.chain(*parts)) == good(whole)
    return [each if isinstance(each, BadRow) else decode_record(each) for each in whole]
