"""Registers datasets and hands out their readers, which all jobs share."""

from collections.abc import Sequence

from mixfeed import checks
from mixfeed.errors import StateMismatch
from mixfeed_server.datasets import formats
from mixfeed_server.datasets.cache import Cache
from mixfeed_server.datasets.catalog import Catalog
from mixfeed_server.datasets.description import Dataset, File, Files, Options, describe
from mixfeed_server.datasets.finding import find_files
from mixfeed_server.datasets.open_files import OpenFiles
from mixfeed_server.datasets.reader import Reader
from mixfeed_server.datasets.roots import DataRoots
from mixfeed_server.datasets.scanning import Progress, scan_files
from mixfeed_server.lru import Lru
from mixfeed_server.mix import MAX_DATASETS


class Library:
    def __init__(self, catalog: Catalog, roots: DataRoots, cache: Cache) -> None:
        self.catalog = catalog
        self._roots, self._cache = roots, cache
        self._open_files = OpenFiles(roots, cache)
        self._readers: Lru[tuple[str, str], Reader] = Lru(2 * MAX_DATASETS)

    def add(
        self,
        name: str,
        patterns: Sequence[str],
        options: Options,
        working_directory: str = "",
        progress: Progress = lambda done, total: None,
    ) -> tuple[Dataset, Files]:
        """Nothing is stored until every file has been read, and then in one write."""
        checks.name("name", name)
        options = formats.check_options(options)
        paths = find_files(self._roots, patterns, working_directory)
        scanned = self._already_scanned(name, options)
        found = scan_files(self._roots, self._cache, paths, options, scanned, progress)
        dataset, files = describe(name, found), Files(options=options, files=found)
        self.catalog.add_dataset(dataset, files)
        self.forget_reader(name, dataset.fingerprint)
        return dataset, files

    def reader(self, name: str, fingerprint: str) -> Reader:
        if reader := self._readers.get((name, fingerprint)):
            return reader
        dataset, files = self.catalog.dataset_with_files(name)
        if dataset.fingerprint != fingerprint:
            raise StateMismatch(
                f"Dataset {name!r} is no longer the one that the job was made with."
            )
        return self._readers.put((name, fingerprint), Reader(files.files, self._open_files))

    def forget_reader(self, name: str, fingerprint: str) -> None:
        """Look the dataset's paths up again next time, in case its files have moved."""
        self._readers.discard((name, fingerprint))

    def _already_scanned(self, name: str, options: Options) -> dict[str, File]:
        files = self.catalog.files_if_any(name)
        if files is None or files.options != options:
            return {}
        # A stamp does not cover an index file, so those pairs are read again.
        return {file.path: file for file in files.files if not file.index_digest}
