"""Compiled files: what one says of where it was made, and whether its plans can run here."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import attrs

from clika_core._errors import invalid
from clika_core._frontend.files.sources import as_path, file_error
from clika_core._ir.graph import Path
from clika_core._ir.plan import CallKernel, CallProgram, KeptPlans
from clika_core._plugins.placement import Device
from clika_core._plugins.registry import Registry
from clika_core._runtime.contents import Contents
from clika_core._runtime.engine import Engine
from clika_core._runtime.storage import fingerprints
from clika_core._runtime.storage.archive import Damaged


def save(contents: Contents, engine: Engine, path: str | os.PathLike[str]) -> None:
    from clika_core._frontend.files.traversal import graphs_within
    from clika_core._frontend.files.writing import replacing
    from clika_core._runtime.storage import storing

    target, model, plugins = as_path(path), contents.get_model(), engine.compiler.site.plugins
    kept = engine.kept() if engine.device.is_host else {}
    operators = {f"{node.domain}.{node.op_type}".lstrip(".") for graph in graphs_within(model.graph) for node in graph}
    owners = _plugins_in(kept, plugins, engine.device)
    options = attrs.asdict(contents.options, filter=lambda field, _: field.name not in ("sample_inputs", "threads"))
    facts = {
        "options": options,
        "ranks": {int(index): int(rank) for index, rank in engine.ranks.items()},
        "backend": engine.device.backend,
        "processor": engine.device.fingerprint(),
        "plugins": owners,
        "release": _release(owners, plugins),
        "custom operators": tuple(sorted(operators & plugins.operators().keys())),
    }
    try:
        if target.exists() and not target.is_file():
            raise invalid(f"cannot save to {target}: it is {'a folder' if target.is_dir() else 'not a regular file'}")
        layout = storing.whole_graph(facts, model, engine.interface, kept, engine.compiler.packed_anywhere())
        with replacing(target, like=target) as file:
            layout.write(file)
    except OSError as error:
        raise file_error(f"cannot save to {target}", error) from error
    except Damaged as error:
        raise invalid(f"cannot save to {target}: what was read back is {error}") from error


def obstacle(facts: Mapping[str, Any], plugins: Registry, device: Device) -> str | None:
    """Why the plans of a file cannot run here, to follow the words "it was compiled"."""
    if facts["backend"] != device.backend:
        return f"for {facts['backend']}, not for {device.backend}"
    if facts["processor"] != device.fingerprint() or (device.is_host and facts["processor"] is None):
        return "for another processor"
    if facts["release"] != _release(facts["plugins"], plugins):
        return "by another release of clika or of a plugin"
    if missing := [name for name in facts["custom operators"] if name not in plugins.operators()]:
        return f"with the operator {missing[0]}, which is not registered"
    return None


def _plugins_in(kept: Mapping[Path, KeptPlans], plugins: Registry, device: Device) -> tuple[str, ...]:
    """The names of the plugins whose compilers and kernels the plans use."""
    compilers = {compiler.name: plugins.owner(compiler) for compiler in plugins.compilers(device.backend)}
    plans = (plan for own in kept.values() for plan in (*own.plans, own.general) if plan is not None)
    actions = [step.action for plan in plans for step in plan.steps]
    owners = {compilers.get(action.compiler, "") for action in actions if isinstance(action, CallProgram)}
    owners |= {action.kernel.rpartition("/")[0] for action in actions if isinstance(action, CallKernel)}
    return tuple(sorted(owners))


def _release(owners: tuple[str, ...], plugins: Registry) -> str:
    return fingerprints.release(
        plugins.entry_points[name].partition(":")[0] for name in owners if name in plugins.entry_points
    )
