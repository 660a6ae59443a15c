"""Calls the lowering of an operator that is not built in, and holds its results against its shape rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from clika_core._ir.dims import Shape, TooComplex
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor
from clika_core._ir.nodes import Node


class LoweringError(Exception):
    """No ClikaError, because the model is not at fault: the partition falls back, as for any failure to compile."""


def checked_call(lower: Callable[..., object], b: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
    try:
        return _validated(b.node, lower(b, *inputs))
    except (TooComplex, MemoryError):
        raise
    except Exception as error:
        raise LoweringError(f"{b.node}: its lowering failed: {type(error).__name__}: {error}") from error


def _validated(node: Node, returned: object) -> Sequence[Tensor]:
    results = returned if isinstance(returned, tuple | list) else [returned]
    for result in results:
        if not isinstance(result, Tensor):
            raise TypeError(f"it must return a Tensor or a tuple of them, not {type(result).__name__}")
    if any(value is not None for value in node.outputs[len(results) :]):
        raise ValueError(f"the node has {len(node.outputs)} outputs, but it gives {len(results)}")
    for value, result in zip(node.outputs, results, strict=False):
        if value is not None and value.shape is not None and not _stretches(result.shape, value.shape):
            raise ValueError(f"it gives the shape {list(result.shape)}, where the rule gives {list(value.shape)}")
    return results


def _stretches(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)
