"""A finalized graph in archives: one with the model and its first plans, and any number that add plans to it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from clika_core._ir.graph import Path
from clika_core._ir.plan import KeptPlans, PackedWeight
from clika_core._runtime.feeds import Interface
from clika_core._runtime.storage.archive import Archive, Damaged, Region, decoding

if TYPE_CHECKING:
    import onnx_ir as ir


class StoredGraph:
    """Each part is decoded when it is asked for, so that a file of another release still gives its model."""

    def __init__(self, base: Archive, additions: Sequence[Archive] = ()) -> None:
        self._base = base
        self._archives = {archive.id: archive for archive in (base, *additions)}
        #: What the writer said about the graph.
        self.facts: Mapping[str, Any] = base.section("facts")

    def model(self) -> ir.Model:
        from clika_core._frontend.files.writing import restore_model

        digest, graph, weights = self._base.section("model")
        if hashlib.sha256(graph.data).hexdigest() != digest:
            raise Damaged("damaged: the digest of its ONNX does not match")
        with decoding():
            return restore_model(graph.tobytes(), weights)

    def interface(self) -> Interface:
        with decoding():
            return Interface(*self._base.section("interface"))

    def plans(self) -> dict[Path, KeptPlans]:
        """By the path of their graph. Later plans come first, since the compiler had seen more when it made them."""
        merged: dict[Path, KeptPlans] = {}
        with decoding():
            for archive in self._archives.values():
                for path, new in archive.section("plans", self._archives).items():
                    old = merged.get(path, KeptPlans())
                    only_general = new.only_general or old.only_general
                    merged[path] = KeptPlans(new.plans + old.plans, new.general or old.general, only_general)
        return merged

    def packed_weights(self) -> list[PackedWeight]:
        return [weight for archive in self._archives.values() for weight in archive.section("packed", self._archives)]

    def regions(self) -> list[Region]:
        return [archive.region() for archive in self._archives.values()]
