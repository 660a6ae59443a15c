"""Calls the lowering of an operator that is not built in, and holds its results against its shape rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from clika_core._ir.dims import TooComplex
from clika_core._ir.loops import misuse
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor
from clika_core._ir.nodes import Node


class LoweringError(Exception):
    """No ClikaError, because the model is not at fault: the partition falls back, as for any failure to compile."""


def checked_call(lower: Callable[..., object], b: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
    b.checks_misuse = True
    try:
        return _validated(b.node, lower(b, *inputs))
    except (TooComplex, MemoryError):
        raise
    except Exception as error:
        raise LoweringError(f"{b.node}: its lowering failed: {type(error).__name__}: {error}") from error
    finally:
        b.checks_misuse = False


def _validated(node: Node, returned: object) -> Sequence[Tensor]:
    results: Sequence[Any] = returned if isinstance(returned, tuple | list) else [returned]
    for result in results:
        if not isinstance(result, Tensor):
            raise TypeError(f"it must return a Tensor or a tuple of them, not {type(result).__name__}")
    if any(value is not None for value in node.outputs[len(results) :]):
        raise ValueError(f"the node has {len(node.outputs)} outputs, but it gives {len(results)}")
    for value, result in zip(node.outputs, results, strict=False):
        if value is not None and value.shape is not None:
            misuse.check_broadcast([result.shape], value.shape)
    return results
