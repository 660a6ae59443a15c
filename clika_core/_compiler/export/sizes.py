"""Tracing folds shape arithmetic into the `content` of values. ONNX needs nodes that compute those values again."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from clika_core._compiler.export.writer import Writer, type_code
from clika_core._ir import dims
from clika_core._ir.dims import Atom, Dim, Sym
from clika_core._ir.nodes import Node, Value
from clika_core._plugins.partitions import NeedsMoreInputs
from clika_core.ops._upgrading import ints


class SizeRebuilder:
    """Computes dimensions from the shapes of a partition's inputs, each as an int64 vector of one element."""

    def __init__(self, writer: Writer, inputs: Sequence[Value]) -> None:
        self._writer, self._inputs = writer, inputs
        #: By its text, the input and the axis at which a dimension can be read.
        self._places = {
            size.text: (value, axis)
            for value in reversed(inputs)
            for axis, size in enumerate(value.shape or ())
            if isinstance(size, Sym)
        }
        self._shapes: dict[Value, Value] = {}
        self._sizes: dict[str, Value] = {}

    def rebuild_all(self, nodes: Sequence[Node]) -> None:
        """Write the nodes for every value with a `content` that `nodes` read, unless it is an input."""
        read = dict.fromkeys(value for node in nodes for value in node.inputs if value is not None)
        contents = {x: x.content for x in read if x.content is not None and x not in self._inputs}
        if unknown := [x for x, content in contents.items() if not all(map(self._is_known, content.flat))]:
            raise NeedsMoreInputs(unknown)
        for value, content in contents.items():
            assert value.dtype is not None
            result = self._writer.compute("Concat", *map(self._size, content.flat), axis=0)
            if content.ndim != 1:
                result = self._writer.compute("Reshape", result, ints(*content.shape))
            if value.dtype == np.int64:
                self._writer.add("Identity", [result], [value], {})
            else:
                self._writer.add("Cast", [result], [value], {"to": type_code(value.dtype)})

    def _is_known(self, size: Dim) -> bool:
        if not isinstance(size, Sym) or size.text in self._places:
            return True
        atoms = (atom for term in size.terms for atom in term if atom.text not in self._places)
        return all(atom.kind != "symbol" and all(map(self._is_known, atom.operands)) for atom in atoms)

    def _size(self, size: Dim) -> Value:
        if not isinstance(size, Sym):
            return ints(size)
        if size.text not in self._sizes:
            self._sizes[size.text] = self._computed(size)
        return self._sizes[size.text]

    def _computed(self, size: Sym) -> Value:
        compute = self._writer.compute
        if size.text in self._places:
            value, axis = self._places[size.text]
            if value not in self._shapes:
                self._shapes[value] = compute("Shape", value, dtype=np.int64)
            return compute("Gather", self._shapes[value], ints(axis))
        if size.atom is not None:
            return self._operation(size.atom)
        terms = []
        for term, scale in size.terms.items():
            factors = [self._size(Sym({(atom,): 1})) for atom in term]
            if scale != 1 or not factors:
                factors.append(ints(scale))
            terms.append(functools.reduce(functools.partial(compute, "Mul"), factors))
        return functools.reduce(functools.partial(compute, "Add"), terms)

    def _operation(self, atom: Atom) -> Value:
        compute = self._writer.compute
        first, second = map(self._size, atom.operands)
        if atom.kind == "floordiv":
            if dims.bounds(atom.operands[0])[0] < 0:  # ONNX's Div rounds toward zero.
                first = compute("Sub", first, compute("Mod", first, second))
            return compute("Div", first, second)
        # Min and Max take no integers in the oldest opset.
        takes_first = compute("Less" if atom.kind == "min" else "Greater", first, second, dtype=bool)
        return compute("Where", takes_first, first, second, dtype=np.int64)
