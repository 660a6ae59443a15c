"""Finds an operator's record, among the built-in ones and those that others add."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clika_core._errors import invalid
from clika_core._ir.nodes import Node
from clika_core._plugins.operators import Operator
from clika_core._plugins.registry import installed


def several(op_types: str, **fields: Any) -> list[Operator]:
    """The same record under each of several names, which spaces separate."""
    return [Operator(op_type, **fields) for op_type in op_types.split()]


@functools.cache
def built_in() -> Mapping[str, Operator]:
    """By name, the `OPERATORS` of every module in this package, so that a new family needs no listing."""
    modules = pkgutil.walk_packages([str(Path(__file__).parent)], "clika_core.ops.")
    families = (getattr(importlib.import_module(module.name), "OPERATORS", ()) for module in modules)
    return {record.name: record for family in families for record in family}


def record_of(node: Node) -> Operator | None:
    return built_in().get(node.operator) or node.custom


def custom_record(name: str, custom: Mapping[str, Operator]) -> Operator | None:
    record = custom.get(name)
    if record is not None and name in built_in():
        warnings.warn(f"a plugin's operator {name} is ignored, because it is built in", RuntimeWarning, stacklevel=2)
        return None
    return record


def register_operator(operator: Operator) -> None:
    """Add an operator for the graphs that this process finalizes from now on.

    It takes the place of an earlier one of the same type and domain, which finalized graphs go on using. Meanwhile
    this process neither reads nor writes the cache of plans, so a package should use the hook `clika_operators`.

    A built-in operator cannot be replaced, because transforms and backends rely on its meaning: INVALID_ARGUMENT.
    """
    if not isinstance(operator, Operator):
        raise invalid(f"register_operator takes an Operator, found {type(operator).__name__}")
    registry = installed()
    if operator.name in built_in() or (operator.compute is not None and _has_built_in_kernel(operator.name)):
        advice = "give yours a domain of its own, or offer a kernel of higher priority through `clika_kernels`"
        raise invalid(f"operator {operator.name} is built in and cannot be replaced: {advice}")
    registry.add_operator(operator)


def unregister_operator(operator: Operator) -> None:
    """Undo `register_operator`, for the graphs that are finalized from now on. NOT_FOUND if it is not registered."""
    installed().remove_operator(operator)


def _has_built_in_kernel(name: str) -> bool:
    kernels = installed().kernels("cpu").get(name, ())
    earlier = installed().operators().get(name)
    return any(kernel.family == "numpy" and not (earlier and kernel is earlier.kernel) for kernel in kernels)
