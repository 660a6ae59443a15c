"""Graph: building and editing, as a thin layer over onnx_ir.Graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NoReturn

import attrs
import onnx_ir as ir

from clika_core._errors import ClikaError, Status, invalid
from clika_core._frontend.files.fields import set_opsets
from clika_core._frontend.files.traversal import describe, remove_nodes
from clika_core._frontend.model.building import Operator, make_node
from clika_core._frontend.model.conversions import Dims, declare, from_spec, to_tensor
from clika_core._frontend.model.copying import copy_model
from clika_core._frontend.model.pool import ValueLike, ValuePool, check_unused, copy_stages
from clika_core._printable import printable_lines
from clika_core._types import TensorSpec

# A pair that the runtimes of the last years all read.
DEFAULT_OPSET, DEFAULT_IR_VERSION = 21, 10


@attrs.frozen(eq=False, repr=False)
class ReturnNode:
    """The read-only sentinel that ends a graph: its inputs are the graph's outputs."""

    op_type: ClassVar[str] = "Return"
    outputs: ClassVar[tuple[()]] = ()
    _graph: ir.Graph

    @property
    def inputs(self) -> tuple[ir.Value, ...]:
        return tuple(self._graph.outputs)


class Graph:
    """A graph to build or edit. Its nodes and values are onnx_ir's, each with one more attribute, `stage`.

    Wherever a value is expected, its name will do, and so will a node with one output. Given an onnx_ir.Graph in the
    place of a name, it edits that graph.
    """

    def __init__(
        self,
        name: str | ir.Graph | None = None,
        *,
        doc_string: str | None = None,
        opset_versions: Mapping[str, int] | None = None,
    ) -> None:
        if isinstance(name, ir.Graph):
            self._graph = name
        else:
            self._graph = ir.Graph([], [], nodes=[], opset_imports={"": DEFAULT_OPSET})
            self.name = name
        # The model that this is the graph of. It has the IR version and the local functions.
        self._model = ir.Model(self._graph, ir_version=DEFAULT_IR_VERSION)
        self._pool = ValuePool(self._graph)
        self._return_node = ReturnNode(self._graph)
        self._stage = 0
        if doc_string is not None:
            self.doc_string = doc_string
        if opset_versions is not None:
            self.opset_versions = opset_versions

    def clone(self) -> Graph:
        """An independent graph with the same nodes, names and stages. The weights, being read-only, are shared."""
        functions = list(self._model.functions.values())
        model = copy_model(ir.Model(self._graph, ir_version=self._model.ir_version, functions=functions))
        copy_stages(self._graph, model.graph)
        twin = Graph(model.graph)
        twin._model, twin._stage = model, self._stage
        return twin

    def __reduce__(self) -> NoReturn:
        raise invalid("a Graph is duplicated only by clone(); to pickle one, put it in an OnnxModel")

    def __str__(self) -> str:
        return printable_lines(self._graph)

    @property
    def ir_graph(self) -> ir.Graph:
        """The graph underneath, for the edits that onnx_ir offers."""
        return self._graph

    @property
    def name(self) -> str | None:
        """The graph's name, or None if it is not set."""
        return self._graph.name or None

    @name.setter
    def name(self, name: str | None) -> None:
        self._graph.name = _optional_text(name, "name")

    @property
    def doc_string(self) -> str | None:
        """The graph's description, or None if it is not set."""
        return self._graph.doc_string or None

    @doc_string.setter
    def doc_string(self, doc_string: str | None) -> None:
        self._graph.doc_string = _optional_text(doc_string, "doc_string")

    @property
    def opset_versions(self) -> dict[str, int]:
        """The opset of each domain, "" being ONNX's own. It is the same dict as the model's `opset_imports`."""
        return self._graph.opset_imports

    @opset_versions.setter
    def opset_versions(self, versions: Mapping[str, int]) -> None:
        set_opsets(self._graph, versions)

    @property
    def nodes(self) -> list[ir.Node]:
        """A new list of the nodes, in their present order. Changing the list does not change the graph."""
        return list(self._graph)

    @property
    def inputs(self) -> list[ir.Value]:
        """All the inputs, those with an initializer too."""
        return list(self._graph.inputs)

    @property
    def outputs(self) -> list[ir.Value]:
        """A new list of the outputs, in order. Changing the list does not change the graph."""
        return list(self._graph.outputs)

    @property
    def return_node(self) -> ReturnNode:
        """A read-only node whose `inputs` are the graph's outputs. It is not among `nodes`."""
        return self._return_node

    def value(self, name: str) -> ir.Value:
        """The input, initializer or node output of that name."""
        return self._pool.find_own(name)

    def next_unique(self) -> str:
        """A name that nothing in the graph has, and that no other call returns."""
        return self._pool.fresh_name("value")

    @property
    def stage(self) -> int:
        """What new nodes and values are stamped with: 0 for the forward pass, 1 for the backward one, and so on."""
        return self._stage

    @stage.setter
    def stage(self, stage: int) -> None:
        if not isinstance(stage, int) or stage < 0:
            raise invalid(f"a stage is an integer from 0, not {stage!r}")
        self._stage = stage

    def advance_stage(self) -> int:
        """Add one to `stage`, and return the new stage."""
        self._stage += 1
        return self._stage

    def add_input(
        self, name: str | TensorSpec | ir.Value | None = None, dtype: Any = None, dims: Dims | None = None
    ) -> ir.Value:
        """Append an input. In `dims`, a dynamic dimension is a name, None or -1."""
        if isinstance(name, TensorSpec):
            name = from_spec(name)
        value = name if isinstance(name, ir.Value) else ir.Value(name=self.next_unique() if name is None else name)
        if value.graph is not None or value.producer() is not None:
            raise invalid(f"the value {value.name!r} already belongs to a graph or a node")
        self._pool.check_free(value.name)
        self._graph.inputs.append(declare(value, dtype, dims))
        self._pool.add(value, self._stage)
        return value

    def erase_input(self, index: int) -> None:
        """Remove an input that nothing uses. Its initializer, if it has one, stays."""
        check_unused(_at(self._graph.inputs, index, "input"))
        self._graph.inputs.pop(index)

    def register_output(
        self, value: ValueLike, dtype: Any = None, dims: Dims | None = None, *, name: str | None = None
    ) -> int:
        """Append an output, and return its index. `name` renames the value."""
        output = self._pool.find_own(value)
        if name is not None and name != output.name:
            self._pool.check_free(name)
        declare(output, dtype, dims)
        output.name = name or output.name or self.next_unique()
        self._graph.outputs.append(output)
        self._pool.add(output, self._stage)
        return len(self._graph.outputs) - 1

    def erase_output(self, index: int) -> None:
        """Stop returning a value. The node that gives it stays."""
        _at(self._graph.outputs, index, "output")
        self._graph.outputs.pop(index)

    def append_node(self, op_type: Operator, *args: Any, **kwargs: Any) -> ir.Node:
        """Add a node at the end: `append_node(op_type, inputs, attributes, *, outputs, domain, name, **attributes)`.

        `outputs`, or `num_outputs`, gives their number or their names; the default is one. An input that is None is
        left out. In the place of all this, a NodeProto or an onnx_ir.Node that is in no graph can be given.
        """
        node = self._make_node(op_type, *args, **kwargs)
        self._graph.append(node)
        return node

    def prepend_node(self, op_type: Operator, *args: Any, **kwargs: Any) -> ir.Node:
        """Like `append_node`, at the start."""
        node = self._make_node(op_type, *args, **kwargs)
        if len(self._graph):
            self._graph.insert_before(self._graph[0], node)
        else:
            self._graph.append(node)
        return node

    def erase_node(self, node: ir.Node) -> None:
        """Remove a node whose outputs nothing uses."""
        if not isinstance(node, ir.Node) or node.graph is not self._graph:
            raise invalid(f"{describe(node) if isinstance(node, ir.Node) else repr(node)} is not a node of this graph")
        check_unused(*node.outputs)
        remove_nodes(self._graph, [node])

    def _make_node(self, op_type: Operator, *args: Any, **kwargs: Any) -> ir.Node:
        node = make_node(self._pool, op_type, *args, **kwargs)
        self._pool.add(node, self._stage)
        for value in node.outputs:
            self._pool.add(value, self._stage)
        return node

    @property
    def initializers(self) -> Mapping[str, ir.Value]:
        """By name. The data of each is its `const_value`."""
        return MappingProxyType(self._graph.initializers)

    @property
    def initializer_names(self) -> list[str]:
        """The names of all the initializers, those that are also inputs too."""
        return list(self._graph.initializers)

    def is_constant_initializer(self, value: ValueLike) -> bool:
        """Whether a value is an initializer of this graph that no caller can override."""
        found = self._graph.initializers.get(value) if isinstance(value, str) else self._pool.find(value)
        if found is None or not found.is_initializer() or found.graph is not self._graph:
            return False
        return not found.is_graph_input() or self._model.ir_version < 4

    def add_initializer(self, *name_and_data: Any, name: str | None = None) -> ir.Value:
        """Add a constant, or give the input of that name a default. The name and the array come in either order."""
        name, tensor = self._named_tensor(name_and_data, name)
        value = self._pool.get(name)
        if value is None or not value.is_graph_input() or value.is_initializer():
            return self.add_initializer_and_create_value(name, tensor)
        if value.dtype not in (None, tensor.dtype):
            raise invalid(f"the input {name!r} is declared {value.dtype}, but the initializer is {tensor.dtype}")
        value.const_value, value.dtype = tensor, tensor.dtype
        self._graph.register_initializer(value)
        return value

    def add_initializer_and_create_value(self, *name_and_data: Any, name: str | None = None) -> ir.Value:
        """Add a constant as a new value. Without a name, it takes the tensor's own or a fresh one."""
        name, tensor = self._named_tensor(name_and_data, name)
        self._pool.check_free(name)
        value = declare(ir.Value(name=name, const_value=tensor), tensor.dtype, tensor.shape.numpy())
        self._graph.register_initializer(value)
        self._pool.add(value, self._stage)
        return value

    def add_initializer_and_input(self, *name_and_data: Any, name: str | None = None) -> ir.Value:
        """Add an input with a default, which a caller may override."""
        if self._model.ir_version < 4:
            message = f"an input with a default needs IR version 4, and the model has {self._model.ir_version}"
            raise ClikaError(Status.FAILED_PRECONDITION, message)
        value = self.add_initializer_and_create_value(*name_and_data, name=name)
        self._graph.inputs.append(value)
        return value

    def erase_initializer(self, value: ValueLike) -> None:
        """Remove an initializer that nothing uses. If it is an input too, the input stays, and must then be fed."""
        self._erase_initializers([self._initializer(value)])

    def erase_initializer_and_input(self, value: ValueLike) -> None:
        """Remove an initializer that nothing uses, and the input of its name if there is one."""
        initializer = self._initializer(value)
        self._erase_initializers([initializer])
        if initializer.is_graph_input():
            self._graph.inputs.remove(initializer)

    def clear_initializers(self) -> None:
        """Remove all initializers, or none if any is in use."""
        self._erase_initializers(list(self._graph.initializers.values()))

    def _initializer(self, value: ValueLike) -> ir.Value:
        found = self._pool.find_own(value)
        if not found.is_initializer():
            raise invalid(f"the value {found.name!r} is not an initializer")
        return found

    def _erase_initializers(self, values: list[ir.Value]) -> None:
        check_unused(*values)
        for value in values:
            del self._graph.initializers[value.name or ""]
            value.const_value = None

    def _named_tensor(self, given: tuple[Any, ...], name: str | None) -> tuple[str, ir.TensorProtocol]:
        if len(given) == 2 and name is None:
            name, data = given if isinstance(given[0], str) else given[::-1]
        elif len(given) == 1 and (name is not None or not isinstance(given[0], str)):
            [data] = given
        else:
            raise invalid("an initializer is given as a name and an array")
        tensor = to_tensor(data)
        return (tensor.name or self.next_unique()) if name is None else name, tensor


def _optional_text(text: str | None, field: str) -> str | None:
    if not isinstance(text, str | None):
        raise invalid(f"a graph's {field} is a string or None, not {type(text).__name__}")
    return text


def _at(values: Sequence[ir.Value], index: int, what: str) -> ir.Value:
    if not isinstance(index, int) or not -len(values) <= index < len(values):
        raise invalid(f"there is no {what} {index!r}: the graph has {len(values)}")
    return values[index]
