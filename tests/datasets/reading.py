"""Registers files and reads them back whole."""

import numpy as np

from mixfeed.records import decode_json
from mixfeed_server.datasets.description import Options


def add(library, *paths, name="d", **options):
    return library.add(name, [str(path) for path in paths], Options(**options))[0]


def read_all(library, dataset):
    reader = library.reader(dataset.name, dataset.fingerprint)
    if dataset.kind == "records":
        return [decode_json(record) for record in reader.records(np.arange(dataset.size))]
    return windows(library, dataset, [0], dataset.size)[0]


def windows(library, dataset, starts, width):
    out = np.empty((len(starts), width), dataset.dtype)
    reader = library.reader(dataset.name, dataset.fingerprint)
    reader.read_windows(np.array(starts), out, np.arange(len(starts)))
    return out.tolist()


def contents(library, *paths, **options):
    return read_all(library, add(library, *paths, **options))
