"""What a Loop and a Scan share: values carried from trip to trip, and rows that are stacked."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from clika_core._compiler.regions.carried import appends_in
from clika_core._compiler.regions.draft import Draft, require
from clika_core._ir import dims
from clika_core._ir.dims import Dim
from clika_core._ir.nodes import Node, Value
from clika_core._ir.regions import Along
from clika_core._limits import MAX_RANK

# A stack of unknown length starts with room for this many rows, if each has at most that many elements.
FIRST_ROWS = 64
SMALL_ROW = 256


class Trip:
    """A traced body. Its carried inputs lie between `before` and `after`, and its outputs begin with any condition.

    A carried value that never changes is captured instead, and the tensors appended to a sequence are rows to stack.
    """

    def __init__(
        self, draft: Draft, before: Sequence[Value], initial: Sequence[Value | None], after: Sequence[Value]
    ) -> None:
        graph = draft.subgraph("body")
        count = 1 if draft.original.op_type == "Loop" else 0
        conditions, following = graph.outputs[:count], graph.outputs[count : count + len(initial)]
        scan_outputs = graph.outputs[count + len(initial) :]
        self._draft, self._initial = draft, [value for value in initial if value is not None]
        require(len(graph.input_specs) == len(before) + len(initial) + len(after))
        require(len(self._initial) == len(following) == len(initial) and len(conditions) == count)
        self._appends = appends_in(graph, list(zip(graph.inputs[len(before) :], following, strict=False)))

        #: The body's values that change, each with the position of the input that it starts from.
        self.carried: dict[Value, int] = {}
        captured: dict[Value, int] = {}
        inputs, changed, appended, inserts = [], [], [], set[Node]()
        for first, last, appends in zip(self._initial, following, self._appends, strict=True):
            if appends is None:
                x = draft.tracer.known(first)
                inputs.append(draft.tracer.new_value(first.name, x.dtype, x.shape))
                self.carried[inputs[-1]] = draft.add_input(first)
                changed.append(last)
            elif appends.rows:
                inputs.append(Value(first.name))
                appended += appends.rows
                inserts.update(appends.nodes)
            else:
                inputs.append(draft.capture(first, captured))

        nodes = [node for node in graph.nodes if node not in inserts]
        graph = attrs.evolve(graph, nodes=nodes, outputs=[*changed, *scan_outputs, *appended, *conditions])
        self.body = draft.body(graph, [*before, *inputs, *after], captured)
        self._finals = [draft.alike(*pair) for pair in zip(self.carried, self.body.outputs, strict=False)]
        #: The scan outputs, then what is appended.
        self.rows = self.body.outputs[len(changed) : len(self.body.outputs) - count]
        self.scan_output_count = len(scan_outputs)

    def add_results(self, stacked: Sequence[Along], trips: Dim | None) -> None:
        """Without `trips`, the shape of a stack is only the room that it starts with."""
        draft = self._draft
        finals = iter([draft.add_output(x.dtype, x.shape) for x in self._finals])
        rows = [draft.tracer.known(row) for row in self.rows]
        require(all(x.rank < MAX_RANK for x in rows))
        room = FIRST_ROWS if all(dims.at_most(dims.product(x.shape), SMALL_ROW) for x in rows) else 1
        length = room if trips is None else trips
        stacks = [
            draft.add_output(x.dtype, (*x.shape[: along.axis], length, *x.shape[along.axis :]))
            for x, along in zip(rows, stacked, strict=True)
        ]
        appended = iter(stacks[self.scan_output_count :])
        for first, appends in zip(self._initial, self._appends, strict=True):
            if appends is not None and appends.rows:
                own = [next(appended) for _ in appends.rows]
                draft.add_result_of(Node("SequenceExtend", [first, *own], [], domain="clika"), (None, None))
            else:
                draft.results.append(next(finals) if appends is None else first)
        for stack in stacks[: self.scan_output_count]:
            if trips is None:  # A plan learns sizes only from the results of plain kernels.
                draft.add_result_of(Node("Identity", [stack], []), (stack.dtype, (None, *(stack.shape or ())[1:])))
            else:
                draft.results.append(stack)
