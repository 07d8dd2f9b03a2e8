"""Registers files and reads them back whole."""

import numpy as np

from mixfeed.records import decode_record
from mixfeed_server.formats import Options


def add(library, *paths, name="d", **options):
    return library.add(name, [str(path) for path in paths], Options(**options))[0]


def read_all(library, dataset):
    reader = library.reader(dataset.name, dataset.fingerprint)
    if dataset.kind == "records":
        return [decode_record(record) for record in reader.records(np.arange(dataset.size))]
    return windows(library, dataset, [0], dataset.size)[0]


def document_starts(library, dataset):
    out, zero = np.empty((1, dataset.size), dataset.dtype), np.array([0])
    places = library.reader(dataset.name, dataset.fingerprint).read_windows(zero, out, zero)
    return sorted(place for each in places for place in each.tolist())


def windows(library, dataset, starts, width):
    out = np.empty((len(starts), width), dataset.dtype)
    reader = library.reader(dataset.name, dataset.fingerprint)
    reader.read_windows(np.array(starts), out, np.arange(len(starts)))
    return out.tolist()


def contents(library, *paths, **options):
    return read_all(library, add(library, *paths, **options))
