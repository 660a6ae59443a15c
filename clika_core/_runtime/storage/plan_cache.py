"""The cache of whole plans, for models that are given by path. Whatever goes wrong with it, the caller compiles."""

from __future__ import annotations

import contextlib
import hashlib
import json
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from clika_core import _progress
from clika_core._errors import ClikaError
from clika_core._frontend.files.sources import HUB_SCHEME, ModelFile
from clika_core._ir import graph
from clika_core._ir.plan import KeptPlans, PackedWeight
from clika_core._runtime.feeds import Interface
from clika_core._runtime.storage import fingerprints, shelf
from clika_core._runtime.storage.archive import Archive, Damaged, Region
from clika_core._runtime.storage.stored_graph import StoredGraph

if TYPE_CHECKING:
    import onnx_ir as ir

#: Plans that are compiled during runs join their entry until it has so many. Each is read at every start.
MAX_ADDITIONS = 48
_ADDITION = "plans-"
#: The addition that completes an entry, with the plans of the first load. It sorts before the others.
_FIRST_PLANS = f"{_ADDITION}0"
_FAILURES = (OSError, Damaged, MemoryError, ClikaError)
Plans = Mapping[graph.Path, KeptPlans]
Compiled = tuple[Plans, Sequence[PackedWeight]]


class CacheEntry:
    """A graph that is in the cache."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        base = shelf.read(folder / shelf.BASE)
        additions: list[Archive] = []
        for path in self._additions():
            addition = shelf.read(path)
            # A writer may have added plans to a base that was evicted meanwhile.
            if {archive.id for archive in (base, *additions)}.issuperset(addition.section("needs")):
                additions.append(addition)
        self.graph = StoredGraph(base, additions)
        if self.graph.facts["key"] != folder.name or not additions:
            raise Damaged("the entry of another model")
        self._stored: list[Region] = self.graph.regions()
        shelf.mark_used(folder)

    def add(self, plans: Plans, packed: Sequence[PackedWeight]) -> None:
        """Store plans that runs have needed, with those of their weights that are not stored yet."""
        from clika_core._runtime.storage import storing

        if not any(kept.plans or kept.general for kept in map(storing.storable, plans.values())):
            return
        with contextlib.suppress(*_FAILURES):
            if (self.folder / shelf.BASE).exists() and len(self._additions()) < MAX_ADDITIONS:
                layout = storing.more_plans(self._stored, plans, packed)
                path = self.folder / f"{_ADDITION}{time.time_ns():020}-{layout.id}"
                shelf.put(path, layout.size, layout.write)
                if path.exists():
                    self._stored = self._stored + layout.regions()

    def _additions(self) -> list[Path]:
        return sorted(path for path in self.folder.iterdir() if path.name.startswith(_ADDITION))


class CacheLookup:
    """Finds or makes the entry for a model's file. `settings` is all else that shapes its plans.

    The key holds the digests of the file and of its external data, so a copy of a model finds the same entry.
    """

    def __init__(self, file: ModelFile, settings: str) -> None:
        self._file, self._settings = file, settings
        self._digest = fingerprints.digest_of_file(file.path)
        self._externals_key = f"external data of {self._digest}"
        #: By location, the digests of the data files that the reader has asked for, taken before it read them.
        self._read: dict[str, tuple[Path, str]] = {}

    def find(self) -> CacheEntry | None:
        locations = json.loads(fingerprints.records.get(self._externals_key) or "[]")
        try:
            digests = {location: fingerprints.digest_of_file(self._file.locate(location)) for location in locations}
        except (OSError, ClikaError):
            return None
        return _open(self._folder(digests))

    def watched_file(self) -> ModelFile:
        """The file, for a reader whose every data file must be part of the key."""

        def locate(location: str) -> Path:
            path = self._file.locate(location)
            self._read[location] = path, fingerprints.digest_of_file(path)
            return path

        return self._file._replace(locate=locate)

    def store(self, model: ir.Model, interface: Interface, compile_plans: Callable[[], Compiled]) -> CacheEntry | None:
        """Store the model that was made of `watched_file`, and its plans. The model is written while they compile."""
        from clika_core._runtime.storage import storing

        folder = self._folder({location: digest for location, (_, digest) in self._read.items()})
        assert folder is not None
        source = self._file.label if HUB_SCHEME in self._file.label else str(self._file.path.absolute())
        base = storing.whole_graph({"key": folder.name, "source": source}, model, interface, {}, [], folder.name)
        abandoned = threading.Event()

        def is_current() -> bool:
            sources = [(self._file.path, self._digest), *self._read.values()]
            return not abandoned.is_set() and all(fingerprints.digest_of_file(path) == old for path, old in sources)

        def write_base() -> None:
            with contextlib.suppress(*_FAILURES):
                if not (folder / shelf.BASE).exists():
                    shelf.put(folder / shelf.BASE, base.size, base.write, is_current)

        writer = threading.Thread(target=write_base, name="clika cache", daemon=True)
        try:
            with contextlib.suppress(RuntimeError):  # If the system refuses a thread, this start goes uncached.
                writer.start()
            plans, packed = compile_plans()
            _progress.reached("storing it for the next start")
            if writer.ident is not None:
                writer.join()
        except BaseException:
            abandoned.set()
            raise
        with contextlib.suppress(*_FAILURES):
            if (folder / shelf.BASE).exists():
                first = storing.more_plans(base.regions(), plans, packed)
                shelf.put(folder / _FIRST_PLANS, first.size, first.write, is_current)
            if self._read:
                fingerprints.records.put(self._externals_key, json.dumps([*self._read]).encode())
        return _open(folder)

    def _folder(self, external_digests: Mapping[str, str]) -> Path | None:
        # The suffix says in which of ONNX's formats the file is read.
        parts = self._settings, self._digest, self._file.path.suffix, sorted(external_digests.items())
        return shelf.folder_for(hashlib.sha256(json.dumps(parts).encode()).hexdigest())


def _open(folder: Path | None) -> CacheEntry | None:
    if folder is None or not (folder / _FIRST_PLANS).exists():
        return None
    try:
        return CacheEntry(folder)
    except (OSError, Damaged, KeyError):
        shelf.remove(folder)
        return None
