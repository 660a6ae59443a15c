"""Calls a kernel, and turns what goes wrong into a ClikaError that says whose fault it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clika_core._errors import ClikaError, Status, invalid
from clika_core._ir.nodes import Node

_NAMED_NODES = 3


def call_kernel(node: Node, outputs: Sequence[object], call: Callable[[], Any], plugin: str | None = None) -> list[Any]:
    """The kernel's results as a list. `outputs` has an item for each of the node's, None for an omitted one."""
    try:
        with np.errstate(all="ignore"):
            results = call()
    except Exception as error:
        raise failure_of(node, error, plugin) from error
    results = results if isinstance(results, tuple) else (results,)
    if any(output is not None for output in outputs[len(results) :]):
        raise invalid(f"{node} has {len(outputs)} outputs, but the operator gives {len(results)}")
    return [np.asarray(result) if isinstance(result, np.generic) else result for result in results[: len(outputs)]]


def failure_of(node: Node, error: Exception, plugin: str | None = None) -> ClikaError:
    """The error of a node's kernel. Raise it `from error`, which keeps the kernel's traceback."""
    where = f"{node}, in plugin {plugin!r}" if plugin else str(node)
    if isinstance(error, ClikaError):
        return ClikaError(error.code, f"{where}: {error.message}")
    if isinstance(error, MemoryError):
        return ClikaError(Status.RESOURCE_EXHAUSTED, f"{where}: out of memory: {error}")
    from_input = isinstance(error, ValueError | LookupError | TypeError | ArithmeticError | AttributeError)
    code = Status.INVALID_ARGUMENT if from_input else Status.INTERNAL
    return ClikaError(code, f"{where}: {type(error).__name__}: {error}")


def listed_nodes(nodes: Sequence[Node]) -> str:
    rest = len(nodes) - _NAMED_NODES
    return ", ".join(map(str, nodes[:_NAMED_NODES])) + (f" and {rest} more" if rest > 0 else "")
