"""Turns a trace into a plan: partitions it, compiles the partitions, and inserts transfers and checks."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import attrs

from clika_core._compiler import ordering
from clika_core._compiler.assignment import Assigner, Assignment
from clika_core._compiler.evaluate import failure_of
from clika_core._compiler.half.placement import read_weights_as_stored
from clika_core._compiler.tracing import READ, Trace
from clika_core._ir import dims
from clika_core._ir.assumptions import Guard
from clika_core._ir.graph import FlatGraph, subgraphs
from clika_core._ir.nodes import Node, Value, sizes_in
from clika_core._limits import MAX_TENSOR_BYTES
from clika_core._plugins.kernels import Kernel
from clika_core._plugins.partitions import LoadContext, Partition, PartitionCompiler, ProgramImage
from clika_core._plugins.placement import Device
from clika_core._runtime import budget, steps, tensors
from clika_core._runtime.extents import Extents, is_hopeless, wide_operands
from clika_core._runtime.plan import Plan
from clika_core._runtime.reports import NodePlacement, Transfer
from clika_core._runtime.steps import Checkpoint, KernelCall, ProgramCall, Run, Step
from clika_core._runtime.weights import WeightStore
from clika_core._types import CompileOptions

#: Gives the function that runs a subgraph, from the values that it captures.
BodyBinder = Callable[[Sequence[Any], Run], Callable[..., list[Any]]]


@attrs.frozen
class Workshop:
    """What all the plans of one finalized graph share."""

    assigner: Assigner
    options: CompileOptions
    weights: Mapping[Device, WeightStore]
    #: Refuses if the model's file has changed, before planning reads constants from it.
    check_file: Callable[[], None]
    shared: dict[str, Any] = attrs.Factory(dict)


class Assembly:
    def __init__(self, trace: Trace, workshop: Workshop, body_binder: Callable[[FlatGraph], BodyBinder]) -> None:
        self._trace, self._workshop, self._body_binder = trace, workshop, body_binder
        self._device, self._host = workshop.assigner.device, workshop.assigner.host
        read_weights_as_stored(trace, workshop.assigner)
        needs = ordering.dependencies(trace)
        reads = {node for node in needs if node.operator == f"clika.{READ}"}
        for node in reads:
            trace.stages[node][0].value.content = None  # From here on it is an ordinary tensor.
        self._limit = min(workshop.options.memory_limit or MAX_TENSOR_BYTES, MAX_TENSOR_BYTES)
        self._assignments = {node: workshop.assigner.assign(node) for node in needs if node not in reads}
        self._order = ordering.schedule(needs, self._group)
        self.problems = [(node, a.reason) for node, a in self._assignments.items() if a.worker is None]
        self.fallbacks = [node for node, a in self._assignments.items() if a.device != self._device]

    def build(self) -> Plan:
        trace = self._trace
        self._slots: list[Any] = [None] * (len(trace.inputs) + 1)
        self._nothing = len(trace.inputs)
        # Where each value is, by device. An input is under None: it may arrive on either side.
        self._places: dict[Value, dict[Device | None, int]] = {x: {None: i} for i, x in enumerate(trace.inputs)}
        self._steps: list[Step] = []
        self._placements: dict[int, NodePlacement] = {}
        self._transfers: list[Transfer] = []
        self._compiled: set[Value] = set()
        self._uses = Counter(v for node in self._order for v in (*node.inputs, *node.captures)) + Counter(trace.outputs)
        results = (value for node in self._order for value in node.outputs if value is not None)
        kinds = [*{(value.shape, value.dtype): value for value in results if value.shape}.values()]
        checkpoints = self._checkpoints(kinds)
        positions = {value: position for position, value in enumerate(trace.inputs)}
        checked = [positions[binding.value] for binding in trace.stages[None]]
        if any(is_hopeless(value, self._limit) for value in kinds):
            return Plan(self._slots, [Step(steps.misfit, [], [])], [], checkpoints[None], checked, {}, [], 0, [])
        for _, group in itertools.groupby(self._order, self._group):
            self._add_group(list(group), checkpoints)
        outputs = [self._fresh(value) for value in trace.outputs]
        steps.release_early(self._steps, outputs)
        devices = (self._assignments[node].device for node in self._order if node in self._assignments)
        partitions = sum(1 for _ in itertools.groupby(devices))
        report = self._placements, self._transfers, partitions, self.fallbacks
        return Plan(self._slots, self._steps, outputs, checkpoints[None], checked, *report)

    def _group(self, node: Node) -> Hashable:
        assignment = self._assignments.get(node, Assignment(self._host, None))
        compiled = isinstance(assignment.worker, PartitionCompiler)
        return id(assignment.device), id(assignment.worker) if compiled else None

    def _checkpoints(self, kinds: Sequence[Value]) -> dict[Node | None, Checkpoint]:
        """Each guard and size limit goes to the stage that runs last among those of its symbols."""
        trace = self._trace
        binders = list(trace.stages)
        position = {node: i for i, node in enumerate([None, *self._order])}

        def last_binder(*sizes: dims.Dim) -> Node | None:
            stages = (binders[trace.context.stages[name]] for dim in sizes for name in dims.symbols_of(dim))
            return max(stages, key=position.__getitem__, default=None)

        guards: dict[Node | None, list[Guard]] = {binder: [] for binder in binders}
        extents = {binder: Extents(self._limit) for binder in binders}
        for guard in trace.context.guards:
            guards[last_binder(guard[0])].append(guard)
        for value in kinds:
            assert value.shape is not None and value.dtype is not None
            count = dims.product(value.shape) * value.dtype.itemsize
            extents[last_binder(*value.shape)].counts.setdefault(count, value.name)
        read = [value for node in self._order for value in node.inputs if value is not None]
        for shape in {value.shape for value in (*kinds, *read) if value.shape}:
            extents[last_binder(*shape)].shapes.append(shape)
        for dim in {dim for value in (*kinds, *read) for dim in sizes_in(value)}:
            for operand in wide_operands(dim):
                extents[last_binder(operand)].operands[operand] = None
        return {node: Checkpoint(trace.stages[node], guards[node], extents[node]) for node in binders}

    def _add_group(self, nodes: list[Node], checkpoints: Mapping[Node | None, Checkpoint]) -> None:
        first = self._assignments.get(nodes[0])
        if first is not None and isinstance(first.worker, PartitionCompiler):
            self._add_partition(nodes, first.device, first.worker)
            return
        for node in nodes:
            assignment = self._assignments.get(node)
            if assignment is not None and isinstance(assignment.worker, Kernel):
                self._add_kernel(node, assignment.device, assignment.worker)
            if checkpoint := checkpoints.get(node):
                place = self._host if assignment is None else assignment.device
                self._add(checkpoint, [self._slot(binding.value, place) for binding in checkpoint.bindings], 0)

    def _add_partition(self, nodes: list[Node], device: Device, compiler: PartitionCompiler) -> None:
        made = [value for node in nodes for value in node.outputs if value is not None]
        used = Counter(value for node in nodes for value in node.inputs if value is not None)
        inside = set(made)
        inputs = [x for x in used if x not in inside and x.constant is None and x.content is None]
        # In the graph's own order, so that a partition which is the whole graph can be called directly.
        if len(nodes) == len(self._order) and all(
            x.shape is not None and x.dtype != object for x in self._trace.inputs
        ):
            inputs = self._trace.inputs if device.is_host else inputs
        first = {value: position for position, value in enumerate(self._trace.outputs)}
        outputs = sorted((x for x in made if self._uses[x] > used[x]), key=lambda x: first.get(x, len(first)))
        workshop = self._workshop
        program = compiler.compile(
            Partition(nodes, inputs, outputs, device, workshop.options, workshop.weights[device])
        )
        if isinstance(program, ProgramImage):
            assert compiler.load is not None
            program = compiler.load(program, LoadContext(device, workshop.options.threads or 1, workshop.shared))
        unchecked = {i: x for i, x in enumerate(inputs) if x not in self._compiled and None not in self._places[x]}
        slots = self._add(ProgramCall(program, unchecked), [self._slot(x, device) for x in inputs], len(outputs))
        self._places.update((value, {device: slot}) for value, slot in zip(outputs, slots, strict=True))
        self._compiled.update(outputs)
        kernels = {node: kernel for kernel, computed in program.steps() for node in computed}
        for node in nodes:
            self._record(node, f"{compiler.name}:{kernels.get(node, 'view')}")

    def _add_kernel(self, node: Node, device: Device, kernel: Kernel) -> None:
        reads = [self._argument(value, position, device, kernel) for position, value in enumerate(node.inputs)]
        reads += [self._slot(value, device) for value in node.captures]
        call = KernelCall(node, f"{kernel.family}:{node.op_type}", self._binder(node, kernel), device.synchronize)
        slots = self._add(call, reads, len(node.outputs))
        self._places.update((value, {device: slot}) for value, slot in zip(node.outputs, slots, strict=True) if value)
        self._record(node, call.name)

    def _binder(self, node: Node, kernel: Kernel) -> Callable[[list[Any], Run], Callable[..., Any]]:
        bodies = [(name, len(body.captures), self._body_binder(body)) for name, body in subgraphs(node).items()]
        if not bodies:
            try:
                function = kernel.bind(node.attributes, len(node.outputs))
            except Exception as error:
                raise failure_of(node, error) from error
            return lambda captured, run: function

        def bind(captured: list[Any], run: Run) -> Callable[..., Any]:
            values = iter(captured)
            bound = {name: binder(list(itertools.islice(values, count)), run) for name, count, binder in bodies}
            return kernel.bind(node.attributes | bound, len(node.outputs))

        return bind

    def _argument(self, value: Value | None, position: int, device: Device, kernel: Kernel) -> int:
        if value is None:
            return self._nothing
        if position not in kernel.packed:
            return self._slot(value, self._host if position in kernel.host_inputs else device)
        weights = self._workshop.weights[device]
        if value.constant is not None:
            return self._constant(weights.pack(kernel.packed[position], value.constant))
        pack = weights.packer(kernel.packed[position])
        return self._add(lambda arrays, _: [pack(*arrays)], [self._slot(value, self._host)], 1)[0]

    def _slot(self, value: Value, device: Device) -> int:
        """The slot that has `value` on `device`, after whatever steps it takes to get it there."""
        places = self._places.setdefault(value, {})
        if device in places:
            return places[device]
        if value.constant is not None:
            home = self._host if value.dtype == object else device
            places[device] = self._constant(self._workshop.weights[home].resident(value.constant))
            return places[device]
        if not places:
            places[self._host] = self._add(steps.from_sizes(value), [], 1)[0]
        source, slot = next(iter(places.items()))
        if source != device and not self._device.is_host:
            move, accelerator = tensors.to_host if device.is_host else tensors.to_device, self._device
            slot = self._add(lambda values, _: [move(values[0], accelerator)], [slot], 1)[0]
            if source is not None:
                self._transfers.append(Transfer(value.name, str(source), str(device)))
        places[device] = slot
        return slot

    def _fresh(self, value: Value) -> int:
        """A slot with the output in memory that nothing else refers to."""
        places = self._places.get(value)
        slot = next(iter(places.values())) if places else self._slot(value, self._host)
        if value in self._compiled:
            self._compiled.remove(value)
            return slot
        device = self._device

        def copy(values: list[Any], _: Run) -> list[Any]:
            budget.require_room_for_copies(values)
            return [tensors.copy_of(values[0], device)]

        return self._add(copy, [slot], 1)[0]

    def _constant(self, tensor: Any) -> int:
        self._slots.append(tensor)
        return len(self._slots) - 1

    def _add(self, compute: Callable[[list[Any], Run], Sequence[Any]], reads: list[int], count: int) -> list[int]:
        writes = [self._constant(None) for _ in range(count)]
        self._steps.append(
            Step(budget.metered(compute) if self._workshop.options.memory_limit else compute, reads, writes)
        )
        return writes

    def _record(self, node: Node, kernel: str) -> None:
        """A node that was expanded is reported by the part of it that fell back, if any did."""
        assignment = self._assignments[node]
        if node.index not in self._placements or assignment.reason:
            placement = NodePlacement(node.name, node.op_type, str(assignment.device), kernel, assignment.reason)
            self._placements[node.index] = placement
