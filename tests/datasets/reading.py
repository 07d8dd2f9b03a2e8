"""Registers files and reads them back whole."""

import numpy as np

from mixfeed.records import decode_json
from mixfeed_server.datasets.description import Options


def add(library, *paths, name="d", **options):
    return library.add(name, [str(path) for path in paths], Options(**options))[0]


def read_all(library, dataset):
    reader = library.reader(dataset.name, dataset.fingerprint)
    if dataset.kind == "records":
        return [decode_json(record) for record in reader.records(range(dataset.size))]
    dtype = np.dtype(dataset.dtype)
    return np.frombuffer(reader.windows([0], dataset.size, dtype)[0], dtype).tolist()


def contents(library, *paths, **options):
    return read_all(library, add(library, *paths, **options))
