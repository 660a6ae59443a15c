"""The operators that generated code covers: the shared ones, and those that have a kind of kernel here."""

import functools

import numpy as np

from clika_core._ir.nodes import Node
from clika_core._plugins.kernels import KernelSet
from clika_core.gpu._small_types import SMALL_TYPES
from clika_core.gpu._target import Target
from clika_core.loops import Lowerer

lowering = KernelSet(family="kernel")


@functools.cache
def lowerer(dtypes: frozenset[np.dtype]) -> Lowerer:
    """`lowering` is complete by now, as the scheduler imports every kind of kernel."""
    return Lowerer(dtypes, lowering, for_states=True)


def refusal(node: Node, target: Target) -> str | None:
    """Why generated code cannot compute the node on a device with these limits, or None if it can."""
    reason = _computes_in_small_types(node) or lowerer(target.dtypes).declines(node)
    return reason or _too_large(node, target) or _needs_float64(node, target)


def _computes_in_small_types(node: Node) -> str | None:
    small = [x.dtype for x in (*node.inputs, *node.outputs) if x is not None and x.dtype in SMALL_TYPES]
    converts = node.op_type in ("Cast", "CastLike")
    return f"no generated kernel for {small[0]}" if small and not converts else None


def _too_large(node: Node, target: Target) -> str | None:
    """Only a weight is sure to need a buffer: fusion may spare any other tensor its memory."""
    largest = max((x.constant.nbytes for x in node.inputs if x is not None and x.constant is not None), default=0)
    if largest > target.largest_buffer:
        return f"a weight of {largest} bytes is past the device's limit of {target.largest_buffer} for one buffer"
    return None


def _needs_float64(node: Node, target: Target) -> str | None:
    """In float32, 3 to the power of 2.0 may come out just below 9, and be truncated to 8."""
    if target.has_float64 or node.operator != "Pow":
        return None
    is_whole = [x is not None and x.dtype is not None and x.dtype.kind in "iu" for x in node.inputs]
    return "a real power of integers needs float64" if is_whole == [True, False] else None
