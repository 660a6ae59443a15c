"""Rewrites a graph so that its layers compute only the real tokens.

A value with a row for each token has two forms: *padded*, as in the model, and *packed*, with the real rows alone. The
nodes that work row by row take the packed form. The others, attention above all, take the padded form, so they keep
every position's meaning, however an exporter spelled them.
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs
import numpy as np

from clika_core._compiler.padding import routes
from clika_core._compiler.padding.tables import Tables
from clika_core._compiler.padding.tracking import Counts, Digit, Tokens
from clika_core._ir import dims
from clika_core._ir.graph import FlatGraph
from clika_core._ir.nodes import Node, Value

_BY_ROWS = (routes.ELEMENTWISE - {"Expand"}) | routes.PRODUCTS | routes.NORMS | routes.QUANTIZERS | routes.REDUCTIONS
_BY_ROWS |= {"Concat", "Slice", "Split"}


def skip_padding(graph: FlatGraph, mask_name: str, *, packs: bool) -> None:
    """In place. Unless it `packs`, the graph is only checked, and its outputs are cleared at the padding."""
    _Rewriter(graph, Tokens(graph, mask_name), packs).rewrite()


@attrs.frozen
class _Rows:
    """A value that is [texts, positions, *features], or has those two axes exchanged, or merged into one."""

    leading_axes: int
    is_text_first: bool
    features: tuple[int, ...]

    @property
    def packed_shape(self) -> list[int]:
        """Of the same rank, so that a node's axes keep their meaning."""
        return [*[1] * (self.leading_axes - 1), -1, *self.features]


class _Rewriter:
    def __init__(self, graph: FlatGraph, tokens: Tokens, packs: bool) -> None:
        self._graph, self._tokens, self._packs = graph, tokens, packs
        self._nodes: list[Node] = []
        self._tables = Tables(tokens, self._nodes)
        self._packed: dict[Value, Value] = {}
        self._unpacked: dict[Value, Value] = {}
        self._packing_nodes: set[Node] = set()
        self._made_packed: set[Value] = set()
        self._users: dict[Value, list[Node]] = {}

    def rewrite(self) -> None:
        graph = self._graph
        for node in graph.nodes:
            for value in filter(None, node.inputs):
                self._users.setdefault(value, []).append(node)
            if self._packs and self._is_worth_packing(node) and self._works_by_rows(node):
                self._packing_nodes.add(node)
                self._made_packed.update(filter(None, node.outputs))
        for node in graph.nodes:
            self._tables.serving = node
            if node in self._packing_nodes:
                self._add_packed(node)
            else:
                self._add_padded(node)
        graph.outputs = [self._cleared(value) for value in graph.outputs]
        graph.nodes = self._nodes
        self._tables.count_tokens_first()

    def _rows_of(self, value: Value) -> _Rows | None:
        digits = sorted(self._tokens.digits.get(value, ()), key=lambda digit: (digit.axis, digit.stride == 1))
        if sum(digit.counts is Counts.POSITIONS for digit in digits) != 1 or digits[-1].axis > 1:
            return None
        shape, leading = self._tokens.shape(value), digits[-1].axis + 1
        features = tuple(size for size in shape[leading:] if isinstance(size, int) and size > 0)
        if dims.product(shape[:leading]) != dims.product(self._tokens.sizes) or len(features) + leading < len(shape):
            return None
        return _Rows(leading, digits[-1].counts is Counts.POSITIONS, features)

    def _is_worth_packing(self, node: Node) -> bool:
        return node.op_type in routes.PRODUCTS or not self._made_packed.isdisjoint(node.inputs)

    def _works_by_rows(self, node: Node) -> bool:
        tokens, results = self._tokens, [*filter(None, node.outputs)]
        own = [value for value in filter(None, node.inputs) if value in tokens.digits]
        forms = [*map(self._rows_of, own + results)]
        if not own or None in forms or (rows := forms[0]) is None:
            return False
        if node.op_type in routes.RESHAPES:
            return True
        if node.operator == "Transpose":
            kept_axes = range(rows.leading_axes, len(tokens.shape(own[0])))
            return [*node.attributes.get("perm", ())[rows.leading_axes :]] == [*kept_axes] and "perm" in node.attributes
        if node.op_type not in _BY_ROWS or len({(form.leading_axes, form.is_text_first) for form in forms if form}) > 1:
            return False
        others = [tokens.shape(value) for value in filter(None, node.inputs) if value not in tokens.digits]
        if node.op_type in routes.PRODUCTS:
            is_plain = node.op_type == "MatMulNBits" or all(len(shape) <= 2 for shape in others)
            has_row_operands = node.op_type == "Gemm" and any(len(x) == 2 and x[0] != 1 for x in others[1:])
            return own == node.inputs[:1] and is_plain and not has_row_operands and not node.attributes.get("transA")
        if node.op_type == "Slice":
            axes = None if (given := node.input(3)) is None else tokens.facts(given).constant
            return axes is not None and bool((axes % len(tokens.shape(own[0])) >= rows.leading_axes).all())
        if node.op_type in routes.REDUCTIONS:
            return True
        features = max(len(form.features) for form in forms if form)
        is_aligned = all(len(form.features) == features for form in forms if form)
        return is_aligned and all(size == 1 for shape in others for size in shape[: max(len(shape) - features, 0)])

    def _add_packed(self, node: Node) -> None:
        inputs = [self._pack(x) if x in self._tokens.digits else x for x in node.inputs]
        if node.op_type in routes.RESHAPES or node.op_type == "Transpose":
            (result,) = filter(None, node.outputs)
            self._packed[result] = self._tables.emit("Reshape", inputs[0], self._form(result).packed_shape)
            return
        outputs = [value and self._packed.setdefault(value, Value(value.name)) for value in node.outputs]
        self._nodes.append(attrs.evolve(node, inputs=inputs, outputs=outputs))

    def _add_padded(self, node: Node) -> None:
        read = self._cleared if node in self._tokens.pickers else self._padded
        inputs = [value and read(value) for value in node.inputs]
        if self._packs and node.operator == "Softmax" and (limited := self._with_key_bounds(node)):
            inputs = [limited]
        self._nodes.append(attrs.evolve(node, inputs=inputs))

    def _form(self, value: Value) -> _Rows:
        rows = self._rows_of(value)
        assert rows is not None
        return rows

    def _pack(self, value: Value) -> Value:
        """The first Reshape refuses a run whose mask does not have the tokens' shape."""
        if value not in self._packed:
            rows, tables = self._form(value), self._tables
            sizes = tables.sizes if rows.is_text_first else tables.sizes[::-1]
            whole = tables.emit("Reshape", value, tables.joined(*sizes, *rows.features), allowzero=1)
            if not rows.is_text_first:
                whole = tables.emit("Transpose", whole, perm=(1, 0, *range(2, 2 + len(rows.features))))
            real = tables.emit("Gather", tables.emit("Reshape", whole, [-1, *rows.features]), tables.places)
            self._packed[value] = tables.emit("Reshape", real, rows.packed_shape)
        return self._packed[value]

    def _padded(self, value: Value) -> Value:
        if value in self._made_packed and value not in self._unpacked:
            rows, tables = self._form(value), self._tables
            table = tables.rows if rows.is_text_first else tables.emit("Transpose", tables.rows)
            if rows.leading_axes == 1:
                table = tables.emit("Reshape", table, [-1])
            real = tables.emit("Reshape", self._packed[value], [-1, *rows.features])
            self._unpacked[value] = tables.emit("Gather", real, table, name=value.name)
        return self._unpacked.get(value, value)

    def _cleared(self, value: Value) -> Value:
        """The padded form, with zeros for the padding."""
        result, tables = self._padded(value), self._tables
        for digits in self._token_digits(value):
            zero = np.zeros((), self._tokens.facts(value).dtype)[()]
            result = tables.emit("Where", tables.spread(tables.is_real, value, digits), result, zero, name=value.name)
        return result

    def _token_digits(self, value: Value) -> Iterator[list[Digit]]:
        """For each way in which the value counts positions, that digit with the one for the texts."""
        digits = self._tokens.digits.get(value, {})
        texts = [digit for digit in digits if digit.counts is Counts.TEXTS]
        if digits and len(texts) != (self._tokens.sizes[Counts.TEXTS] != 1):
            raise self._tokens.refusal(f"the texts of a batch cannot be told apart in {value.name!r}")
        return ([*texts, digit] for digit in digits if digit.counts is Counts.POSITIONS)

    def _with_key_bounds(self, softmax: Node) -> Value | None:
        """Attention's scores, with minus infinity outside each text. Generated code skips what is hidden so."""
        (scores,), tables = filter(None, softmax.inputs), self._tables
        last_axis = len(self._tokens.shape(scores)) - 1
        pairs = sorted(self._token_digits(scores), key=lambda digits: digits[-1].axis)
        if len(pairs) != 2 or pairs[1][-1] != Digit(last_axis, 1, Counts.POSITIONS):
            return None
        over_keys = softmax.attributes.get("axis", -1) in (-1, last_axis)
        if not over_keys or not self._only_real_rows_are_read(softmax):
            return None
        # Comparisons of the scores' own shape stay in their kernel. Smaller ones would be stored, and hide the bounds.
        shape = tables.emit("Shape", self._padded(scores))
        first, last = (tables.emit("Expand", tables.spread(x, scores, pairs[0]), shape) for x in tables.key_bounds)
        from_first = tables.emit("LessOrEqual", first, tables.positions())
        is_inside = tables.emit("And", from_first, tables.emit("LessOrEqual", tables.positions(), last))
        hidden = np.array(-np.inf, self._tokens.facts(scores).dtype)[()]
        return tables.emit("Where", is_inside, self._padded(scores), hidden)

    def _only_real_rows_are_read(self, softmax: Node) -> bool:
        """A padded query that sees no key gives NaN, which must go nowhere."""
        waiting, seen = [softmax], {softmax}
        while waiting:
            for value in filter(None, waiting.pop().outputs):
                if value not in self._tokens.digits:
                    return False
                users = {node for node in self._users.get(value, ()) if node.op_type != "Shape"} - seen
                if any(node.op_type == "Softmax" or node.operator in routes.FUSED_ATTENTION for node in users):
                    return False
                seen |= users
                waiting += users - self._packing_nodes
        return True
