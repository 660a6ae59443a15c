"""Finds the products and embeddings whose weights can be quantized without samples, and hands them to a format."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import onnx_ir as ir

from clika_core.backend import Array
from clika_core.transform import Editor, constant_of, graphs_within
from clika_transforms._matching import input_at

#: A smaller table is no vocabulary, and saves little.
_SMALLEST_VOCABULARY, _NARROWEST_EMBEDDING = 256, 16
#: Gives the initializers of quantized [rows, width] weights. Equal weights get the same ones.
Store = Callable[[Array, Callable[[Array], Sequence[Array]]], list[ir.Value]]


class WeightFormat(Protocol):
    """Inserts the nodes that replace one, and returns their result. Weights have a row for each result or token."""

    least_opset: int
    dtypes: tuple[type, ...]

    def product(
        self, editor: Editor, node: ir.Node, weights: Array, store: Store, *, is_vocabulary: bool
    ) -> ir.Value: ...

    def lookup(self, editor: Editor, node: ir.Node, table: Array, store: Store) -> ir.Value | None: ...


class WeightQuantizer:
    """A rule for `rewrite`, good for one pass."""

    def __init__(self, model: ir.Model, form: WeightFormat) -> None:
        self._model, self._form = model, form
        self._stored: list[tuple[Array, object, list[ir.Value]]] = []
        nodes = [node for graph in graphs_within(model.graph) for node in graph]
        self._table_shapes = {table.shape for node in nodes if (table := self._table_of(node)) is not None}
        self._names = {name for graph in graphs_within(model.graph) for name in graph.initializers}

    def __call__(self, editor: Editor, node: ir.Node) -> None:
        if (table := self._table_of(node)) is not None:
            if (result := self._form.lookup(editor, node, table, self._store)) is not None:
                _replace(editor, node, result)
        elif (weights := self._weights_of(node)) is not None:
            is_vocabulary = weights.shape in self._table_shapes
            result = self._form.product(editor, node, weights, self._store, is_vocabulary=is_vocabulary)
            if (bias := input_at(node, 2)) is not None:
                result = editor.insert(node, "Add", [result, bias])
            _replace(editor, node, result)

    def _table_of(self, node: ir.Node) -> Array | None:
        """The table of a Gather that looks up a model's token ids."""
        if node.op_type != "Gather" or node.domain or node.attributes.get_int("axis", 0) != 0:
            return None
        ids = node.inputs[1]
        while ids is not None and (producer := ids.producer()) and producer.op_type in ("Cast", "Reshape"):
            ids = producer.inputs[0]
        if ids is None or ids not in self._model.graph.inputs or "pos" in (ids.name or "").lower():
            return None
        table = self._matrix(node.inputs[0])
        if table is None or len(table) < _SMALLEST_VOCABULARY or table.shape[1] < _NARROWEST_EMBEDDING:
            return None
        return table

    def _weights_of(self, node: ir.Node) -> Array | None:
        attributes = node.attributes
        is_scaled = attributes.get_float("alpha", 1.0) != 1 or attributes.get_float("beta", 1.0) != 1
        if node.op_type == "Gather" or is_scaled or attributes.get_int("transA", 0) != 0:
            return None
        weights = self._matrix(node.inputs[1])
        return weights if weights is None or attributes.get_int("transB", 0) != 0 else weights.T

    def _matrix(self, value: ir.Value | None) -> Array | None:
        producer = value and value.producer()
        if producer and producer.op_type == "Transpose" and [*producer.attributes.get_ints("perm", (1, 0))] == [1, 0]:
            matrix = self._matrix(producer.inputs[0])
            return None if matrix is None else matrix.T
        matrix = constant_of(value)
        if matrix is None or matrix.ndim != 2 or not matrix.size or matrix.dtype not in self._form.dtypes:
            return None
        return matrix if np.isfinite(matrix).all() else None

    def _store(self, weights: Array, quantize: Callable[[Array], Sequence[Array]]) -> list[ir.Value]:
        """In the main graph, so that the branches of an If share them."""
        for known, way, values in self._stored:
            is_alike = way == quantize and known.dtype == weights.dtype and np.array_equal(known[0], weights[0])
            if is_alike and np.array_equal(known, weights):
                return values
        values = [self._initializer(array) for array in quantize(weights)]
        self._stored.append((weights, quantize, values))
        return values

    def _initializer(self, array: Array) -> ir.Value:
        name = f"quantized_{len(self._names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        tensor = ir.Tensor(np.ascontiguousarray(array), name=name)
        value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)
        self._model.graph.register_initializer(value)
        return value


def _replace(editor: Editor, node: ir.Node, result: ir.Value) -> None:
    """The result keeps its name and its declared shape, which may be all that tells the size of a decoder's heads."""
    (old,) = node.outputs
    editor.replace(node, [result])
    result.name, result.type, result.shape = old.name, old.type, old.shape
