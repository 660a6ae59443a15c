"""Lays out the archives that `StoredGraph` reads."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from clika_core._frontend.files.writing import dump_model
from clika_core._ir.graph import Path
from clika_core._ir.plan import AS_IT_IS, KeptPlans, PackedWeight, Plan
from clika_core._runtime.feeds import Interface
from clika_core._runtime.storage.archive import Region
from clika_core._runtime.storage.archive_writer import ArchiveWriter, Layout, arrays_in
from clika_core._runtime.storage.codec import Unstorable


def whole_graph(
    facts: Mapping[str, Any],
    model: ir.Model,
    interface: Interface,
    plans: Mapping[Path, KeptPlans],
    packed: Sequence[PackedWeight],
    seed: str | None = None,
) -> Layout:
    """Plans that cannot be stored are left out, and are compiled again from the model."""
    writer, (graph, weights) = ArchiveWriter(), dump_model(model)
    writer.add("facts", dict(facts))
    writer.add("model", (hashlib.sha256(graph).hexdigest(), np.frombuffer(graph, np.uint8), weights))
    writer.add("interface", interface.as_data())
    return _with_plans(writer, plans, packed).layout(seed)


def more_plans(stored: Sequence[Region], plans: Mapping[Path, KeptPlans], packed: Sequence[PackedWeight]) -> Layout:
    """An addition, which refers to the weights that are `stored` already."""
    writer = ArchiveWriter(stored)
    writer.add("needs", tuple({region.archive for region in stored}))
    return _with_plans(writer, plans, packed).layout()


def storable(kept: KeptPlans) -> KeptPlans:
    general = kept.general if kept.general and _can_be_stored(kept.general) else None
    return KeptPlans(tuple(filter(_can_be_stored, kept.plans)), general, kept.only_general)


def _with_plans(
    writer: ArchiveWriter, plans: Mapping[Path, KeptPlans], packed: Sequence[PackedWeight]
) -> ArchiveWriter:
    for weight in packed:
        if weight.recipe == AS_IT_IS and isinstance(weight.result, np.ndarray):
            writer.note_copy(weight.result, weight.source)
    writer.add("plans", {path: storable(kept) for path, kept in plans.items()}, is_read_by_runs=True)
    # A recipe that names an object by its address would mean something else in another process.
    lasting = (weight for weight in packed if weight.recipe != AS_IT_IS and " at 0x" not in weight.recipe)
    writer.add("packed", tuple(writer.already_held(lasting)))
    return writer


def _can_be_stored(plan: Plan) -> bool:
    try:
        arrays_in(plan)
    except Unstorable:
        return False
    return plan.is_worth_storing
