"""Lowers a partition's nodes to fused kernels."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import attrs
import numpy as np

from clika_core._compiler.lowering import fusion
from clika_core._compiler.lowering.custom import checked_call
from clika_core._compiler.lowering.inlining import Inlining, axis_of, shape_of
from clika_core._compiler.lowering.regions import RegionLowering, new_view
from clika_core._frontend.files.mapping import check_unchanged
from clika_core._ir import dims
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.growth import APPENDING
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.kernels import Loop, LoopKernel, Store
from clika_core._ir.loops.tensor import Tensor, equal, is_half, where
from clika_core._ir.loops.views import Buffer, View
from clika_core._ir.nodes import Node, Value
from clika_core._ir.regions import Body, region_of
from clika_core._plugins.kernels import Kernel
from clika_core._plugins.partitions import Partition
from clika_core._types import Array
from clika_core.ops._catalog import record_of


@attrs.frozen
class Lowered:
    """Kernels in execution order. The buffers of the inputs and outputs are dense and row-major."""

    kernels: Sequence[LoopKernel]
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]


class Lowerer:
    """Turns partitions into fused kernels, for a backend that generates code.

    It takes a node if the operator has a lowering, and all its inputs and outputs have one of `dtypes`. The lowerings
    are those of the `Operator` records, built in or not, and the backend's own `extra` ones, which go first. An extra
    lowering is a `Kernel` whose function is written like an operator's `lower`, and whose `family` is like `fuses_as`.

    With `for_states`, kernels may write into a partition's input, which is how a state's caches grow in place. With
    `for_decoders`, an `Attention` kernel may have a `sink` and `lookups`.
    """

    def __init__(
        self,
        dtypes: Collection[np.dtype],
        extra: Iterable[Kernel] = (),
        *,
        for_states: bool = False,
        for_decoders: bool = False,
    ) -> None:
        self._dtypes, self._extra, self._for_states, self._for_decoders = set(dtypes), extra, for_states, for_decoders

    @functools.cached_property
    def _extra_by_name(self) -> dict[str, Kernel]:
        return {entry.operator: entry for entry in self._extra}

    def _lowering_of(self, node: Node) -> Kernel | None:
        record = record_of(node)
        return self._extra_by_name.get(node.operator) or (record.lowering if record else None)

    def declines(self, node: Node) -> str | None:
        """The reason why the node cannot be lowered, or None if it can."""
        if region_of(node):  # Each node of its bodies has been asked about.
            return self._lacking_type(node)
        entry = self._lowering_of(node)
        if entry is None or node.resolved is None or (node.operator == f"clika.{APPENDING}" and not self._for_states):
            return "no generated kernel"
        if not entry.factory and len(node.inputs) > _most_inputs(entry.function):
            return "it has too many inputs"
        return self._lacking_type(node) or entry.refusal(attrs.evolve(node, attributes=node.resolved))

    def _lacking_type(self, node: Node) -> str | None:
        for value in (*node.inputs, *node.outputs):
            if value is not None and value.dtype not in self._dtypes:
                return f"no generated kernel for {value.dtype}"
        return None

    def lower(self, partition: Partition, matrix_type: np.dtype | None = None) -> Lowered:
        """The kernels of a partition, none of whose nodes is declined.

        With a `matrix_type`, float32 activations are cast to that type before they meet constant weights.
        """
        b = Builder(matrix_type)
        b.fuses_sinks = self._for_decoders
        inputs, outputs = ({x: new_view(x) for x in values} for values in (partition.inputs, partition.outputs))
        given = {value: b.read(view, shape_of(value)) for value, view in inputs.items()}
        kernels = _Lowering(partition, self._lowering_of, b, given, list(outputs.items())).run()
        return Lowered(kernels, [view.buffer for view in inputs.values()], [view.buffer for view in outputs.values()])


class _Lowering:
    """Of a partition or a region's body, from the `given` tensors. Each of `targets` is a value and where it goes."""

    def __init__(
        self,
        partition: Partition,
        lowering_of: Callable[[Node], Kernel | None],
        builder: Builder,
        given: Mapping[Value, Tensor],
        targets: Sequence[tuple[Value, View]],
    ) -> None:
        made = {value for node in partition.nodes for value in node.outputs}
        self._outputs = builder.outputs = {value: view for value, view in targets if value in made}
        self._partition, self._lowering_of, self._builder, self._targets = partition, lowering_of, builder, targets
        self._inlining = Inlining(attrs.evolve(partition, outputs=list(self._outputs)), self._family)
        self._tensors = dict(given)
        self._joined: dict[Node, View] = {}

    def run(self) -> list[LoopKernel]:
        for node in self._partition.nodes:
            self._builder.node = node
            for result, x in zip(node.outputs, self._lower(node), strict=False):
                if result is not None:
                    self._tensors[result] = self._settle(result, self._owing(x.cast(result.dtype), node, result))
        for value, view in self._targets:
            if self._outputs.get(value) != view:  # A body may give an input, a constant, or one value twice.
                self._builder.kernels.append(Loop(shape=view.shape, stores=(Store(view, self._tensor(value).expr),)))
        needed = {view.buffer for _, view in self._targets} | self._builder.cache_buffers
        return fusion.fuse(self._builder.kernels, needed, for_decoders=self._builder.fuses_sinks)

    def _family(self, node: Node) -> str:
        entry = self._lowering_of(node)
        return "kernel" if entry is None else entry.family

    def _lower_body(
        self, body: Body, b: Builder, given: Mapping[Value, Tensor], targets: Sequence[tuple[Value, View]]
    ) -> list[LoopKernel]:
        partition = attrs.evolve(self._partition, nodes=body.nodes, inputs=list(given), outputs=body.outputs)
        return _Lowering(partition, self._lowering_of, b, given, targets).run()

    def _owing(self, x: Tensor, node: Node, value: Value) -> Tensor:
        """The result, marked as waiting for the node's work unless a kernel has already done it all."""
        x, kernels = x.broadcast(shape_of(value)), self._builder.kernels
        is_done = x.expr.view is not None and kernels and node in kernels[-1].nodes
        return x if is_done else attrs.evolve(x, nodes=(*x.nodes, node))

    def _lower(self, node: Node) -> Sequence[Tensor]:
        b, entry = self._builder, self._lowering_of(node)
        if region := region_of(node):  # Its last input only lists sizes.
            operands = [self._tensor(value) for value in node.inputs[:-1] if value is not None]
            return RegionLowering(b, operands, self._lower_body).lower(region)
        assert entry is not None
        if all(value is None or 0 in shape_of(value) for value in node.outputs):
            return [b.number(0) for _ in node.outputs]
        inputs = [None if value is None else self._tensor(value) for value in node.inputs]
        if entry.family != "view" or b.output.dtype == np.float32:
            inputs = [x.cast(np.float32) if x is not None and is_half(x.dtype) else x for x in inputs]
        if node in self._inlining.concatenations:
            return [self._concatenate(node, [x for x in inputs if x is not None])]
        assert node.resolved is not None
        lower = entry.bind(node.resolved, len(node.outputs))
        results = lower(b, *inputs) if node.custom is None else checked_call(lower, b, inputs)
        return [results] if isinstance(results, Tensor) else results

    def _tensor(self, value: Value) -> Tensor:
        if value not in self._tensors:
            self._tensors[value] = self._content(value) if value.constant is None else self._constant(value.constant)
        return self._tensors[value]

    def _constant(self, array: Array) -> Tensor:
        check_unchanged(array)  # A backend may lower a partition again, long after the graph was finalized.
        return self._builder.constant(array)

    def _content(self, value: Value) -> Tensor:
        assert value.content is not None
        b, elements = self._builder, list(value.content.flat)
        x = b.number(elements[0]).broadcast([len(elements)])
        for position, element in enumerate(elements[1:], 1):
            x = where(equal(b.positions(x.shape, 0), position), b.number(element), x)
        return x.reshape(shape_of(value)).cast(value.dtype)

    def _settle(self, value: Value, x: Tensor) -> Tensor:
        """Store the value if it is an output, is used in several places, or has grown too large."""
        b = self._builder
        if value in self._outputs:
            stored = x if self._is_row_major(x) else b.store(x)
            if stored.expr.view != self._outputs[value]:
                b.write([self._outputs[value]], [stored])
            kept = b.read(self._outputs[value], x.shape) if stored is x and not x.expr.view else stored
            return attrs.evolve(kept, quantized=x.quantized)
        if value not in self._inlining.shared or x.expr.op in ("const", "index"):
            return b.shallow(x)
        if x.quantized is not None:  # Its integers take a quarter of the memory, and some users want just those.
            return attrs.evolve(x.quantized, integers=b.store(x.quantized.integers)).real().cast(x.dtype)
        if x.expr.view is None and x.unwidened().expr.view is not None and value in self._inlining.read_by_loops:
            return x  # Widening at each load costs less than a float32 copy.
        # Any other view is either in its place already, or another value's memory.
        is_fresh = x.expr.view is None or b.node in self._inlining.accumulating
        if is_fresh and (place := self._place_in_concatenation(value, x)):
            b.write([place], [x])
            return b.read(place, x.shape)
        return b.store(x)

    def _is_row_major(self, x: Tensor) -> bool:
        order = [axis for axis in self._builder.natural_order(x) if x.shape[axis] != 1]
        return not order or order[-1] == max(order) or (x.expr.view is None and not x.reduced)

    def _place_in_concatenation(self, value: Value, x: Tensor) -> View | None:
        if value not in self._inlining.parts:
            return None
        node, start = self._inlining.parts[value]
        return self._part(node, self._builder.natural_order(x), start, x.shape)

    def _part(self, node: Node, order: Sequence[int], start: Dim, shape: Shape) -> View:
        """Where a part of a Concat lies. The first one to ask chooses the layout."""
        whole, axis = node.outputs[0], axis_of(node)
        assert whole is not None and whole.dtype is not None
        if node not in self._joined:
            self._joined[node] = self._outputs.get(whole) or View.new(whole.dtype, shape_of(whole), order)
        return self._joined[node].through(self._joined[node].strides.cut(axis, start, shape[axis]))

    def _concatenate(self, node: Node, parts: Sequence[Tensor]) -> Tensor:
        b, axis = self._builder, axis_of(node)
        order = b.natural_order(max(parts, key=lambda x: dims.nominal(dims.product(x.shape))))
        start: Dim = 0
        for x in parts:
            place = self._part(node, order, start, x.shape)
            if x.expr.view != place and 0 not in x.shape:
                b.write([place], [attrs.evolve(x, nodes=(*x.nodes, node))])
            start = start + x.shape[axis]
        return b.read(self._joined[node], b.shape)


@functools.cache
def _most_inputs(lowering: Callable[..., object]) -> float:
    """No schema holds a node of another domain to its number of inputs."""
    signature = inspect.getfullargspec(lowering)
    return math.inf if signature.varargs else len(signature.args) - 1
