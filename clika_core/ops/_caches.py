"""The compiler's own operators for the pools of a state, which `_ir/growth.py` describes."""

from typing import Any, NamedTuple

import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.growth import APPENDING, CACHED_PAST, LENGTH
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor
from clika_core._ir.nodes import Node, Value
from clika_core._plugins.operators import Operator
from clika_core.ops._catalog import built_in
from clika_core.ops._context import Context, Fact, Inferred, result


class Slot(NamedTuple):
    """One growing value's place in its pool. A half-precision value is held in float32, but rounded to `dtype`."""

    position: int
    axis: int
    dtype: np.dtype

    def shape(self, pool: Shape, length: Dim) -> Shape:
        return tuple(length if axis == self.axis else size for axis, size in enumerate(pool[1:]))

    def room(self, pool: Tensor) -> Tensor:
        return pool.cut(0, self.position, 1).reshape(pool.shape[1:])


class Extension(NamedTuple):
    """A node's output that extends its input. `is_widened` if the node takes the past as the pool holds it."""

    input: int
    output: int
    slot: Slot
    is_widened: bool


def infer_cached_past(c: Context, length: Fact, pool: Fact, *, slot: Slot) -> Inferred:
    return result(slot.dtype, slot.shape(pool.shape, length.shape[0]), slot=slot)


def lower_cached_past(b: Builder, length: Tensor, pool: Tensor, *, slot: Slot) -> Tensor:
    return slot.room(pool).cut(slot.axis, 0, length.shape[0])


def infer_appending(
    c: Context, length: Fact, earlier: Fact | None, *inputs: Any, node: Node, extensions: tuple[Extension, ...]
) -> Inferred:
    """`node`, with a pool in the place of each past. Its first output, like `earlier`, has the new length."""
    facts, (old,), rule = list(inputs), length.shape, built_in()[node.operator].rule
    assert rule is not None
    for position, _, slot, is_widened in extensions:
        pool = inputs[position]
        past = Value(pool.value.name, pool.dtype if is_widened else slot.dtype, slot.shape(pool.shape, old))
        facts[position] = Fact(np.dtype(past.dtype), past.shape or (), past)
    inferred = rule.bind(node.attributes, len(node.outputs))(c, *facts)
    first = extensions[0]
    new = inferred.outputs[first.output][1][first.slot.axis]
    equalities = [] if earlier is None else [(earlier.shape[0], new)]
    if node.op_type == "GroupQueryAttention":  # Its past may also be a buffer of a fixed size.
        equalities.append((inferred.resolved["total"], old + facts[0].shape[1]))
    for position, output, slot, _ in extensions:
        equalities += zip(inferred.outputs[output][1], slot.shape(inputs[position].shape, new), strict=True)
    if not all(c.try_equal(*pair) for pair in equalities):
        raise Undecided
    resolved = {"node": node, "extensions": extensions, "keywords": inferred.resolved}
    return Inferred([(np.dtype(LENGTH.dtype), (new,)), *inferred.outputs], resolved)


def lower_appending(
    b: Builder,
    length: Tensor,
    earlier: Tensor | None,
    *inputs: Any,
    node: Node,
    extensions: tuple[Extension, ...],
    keywords: dict[str, Any],
) -> list[Tensor]:
    operands = list(inputs)
    for position, _, slot, _ in extensions:
        operands[position] = b.growing(slot.room(inputs[position]), slot.axis, length.shape[0], slot.dtype)
    if node.op_type == "Concat":
        return [b.number(0), b.concatenate(operands, keywords["axis"])]
    lowering = built_in()[node.operator].lowering
    assert lowering is not None
    return [b.number(0), *lowering.bind(keywords, len(node.outputs))(b, *operands)]


OPERATORS = [
    Operator(CACHED_PAST, domain="clika", shape=infer_cached_past, lower=lower_cached_past, fuses_as="view"),
    Operator(APPENDING, domain="clika", shape=infer_appending, lower=lower_appending, fuses_as="kernel"),
]
