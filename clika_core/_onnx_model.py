"""OnnxModel: an ONNX file in memory, and the way from it to a ModelGraph."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import onnx
import onnx_ir as ir

from clika_core import _forking
from clika_core._errors import invalid
from clika_core._frontend.files.decoding import ABSENT
from clika_core._frontend.files.fields import set_opsets
from clika_core._frontend.files.reading import Source, read_model
from clika_core._frontend.files.specs import spec_of
from clika_core._frontend.files.writing import dump_model, restore_model, save_model
from clika_core._frontend.model.copying import copy_model
from clika_core._frontend.model.graph import DEFAULT_IR_VERSION, Graph
from clika_core._frontend.model.preparation import prepare, prepare_for_saving
from clika_core._optimizer.last_position import keep_last_position
from clika_core._runtime.model_graph import ModelGraph
from clika_core._types import CompileOptions, TensorSpec

_T = TypeVar("_T", str, int)


class _Field(Generic[_T]):
    """A string or number of the model. As in the file, one that is not set reads as "" or 0."""

    def __init__(self, kind: type[_T]) -> None:
        self._kind: type[_T] = kind

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: OnnxModel | None, owner: type) -> _T:
        return getattr(model and model._model, self._name, None) or self._kind()

    def __set__(self, model: OnnxModel, value: _T | None) -> None:
        if not isinstance(value, self._kind | None) or (isinstance(value, int) and abs(value) >= 1 << 63):
            raise invalid(
                f"{self._name} must be {'a string' if self._kind is str else 'a 64-bit integer'}, not {value!r}"
            )
        setattr(model._model, self._name, value or self._kind())


class OnnxModel:
    """A model's metadata and graph, to read, edit, save and compile. `OnnxModel()` has no graph yet.

    The fields `ir_version`, `model_version`, `producer_name`, `producer_version`, `domain` and `doc_string` can be set,
    and survive a save. A field that is not set reads as 0 or "". A value of another type is INVALID_ARGUMENT.
    """

    ir_version = _Field(int)
    producer_name = _Field(str)
    producer_version = _Field(str)
    domain = _Field(str)
    model_version = _Field(int)
    doc_string = _Field(str)

    def __init__(self) -> None:
        self._model = ir.Model(_no_graph(), ir_version=DEFAULT_IR_VERSION)
        self._graph: Graph | None = None

    @classmethod
    @_forking.postponed()
    def open(cls, source: Source) -> OnnxModel:
        """Read a path, an `hf://ORG/REPO/PATH.onnx` address, bytes, or an onnx.ModelProto, which is never modified.

        A missing file is NOT_FOUND. Anything that is no ONNX model, a compiled file included, is INVALID_ARGUMENT.
        Large weights stay in the file. If the file is written to, compiling, finalizing and saving are
        FAILED_PRECONDITION; deleting it or renaming another over it is safe.
        """
        return cls._holding(read_model(source))

    @classmethod
    def from_graph(cls, graph: Graph | ir.Graph | ModelGraph, **fields: Any) -> OnnxModel:
        """A model that holds the graph itself, so later edits change the model. Of a ModelGraph it holds a copy.

        Keywords set the model's fields, `opset_imports` and `metadata`. Any other keyword is INVALID_ARGUMENT.
        """
        if isinstance(graph, ModelGraph):
            model = cls._holding(copy_model(graph.model))
        else:
            model = cls()
            model.producer_name = "clika"
            editable = _editable(graph)
            needed = onnx.helper.OP_SET_ID_VERSION_MAP.get(("ai.onnx", editable.opset_versions.get("", 0)), 0)
            model.ir_version = max(editable._model.ir_version, needed)
            model.graph = editable
        for name, value in fields.items():
            if name not in ("opset_imports", "metadata") and not isinstance(vars(OnnxModel).get(name), _Field):
                raise invalid(f"{name!r} is not a field of a model")
            setattr(model, name, value)
        return model

    @classmethod
    def _holding(cls, model: ir.Model) -> OnnxModel:
        result = cls()
        result._model = model
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, dump_model(self._model)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs(), self.outputs()))
        return f"<OnnxModel of {len(self._model.graph)} nodes: ({inputs}) -> ({outputs})>"

    @property
    def opset_imports(self) -> dict[str, int]:
        """The opset of each domain, "" being ONNX's own; the highest, if the file imports a domain twice."""
        return self._model.opset_imports

    @opset_imports.setter
    def opset_imports(self, versions: Mapping[str, int]) -> None:
        set_opsets(self._model.graph, versions)

    @property
    def metadata(self) -> dict[str, str]:
        """The model's own keys and values. Of a key that the file repeats, the last value counts."""
        return self._model.metadata_props

    @metadata.setter
    def metadata(self, entries: Mapping[str, str]) -> None:
        if not isinstance(entries, Mapping) or not all(isinstance(part, str) for part in (*entries, *entries.values())):
            raise invalid(f"metadata maps strings to strings, unlike {entries!r:.80}")
        replacement = dict(entries)
        self._model.metadata_props.clear()
        self._model.metadata_props.update(replacement)

    @property
    def has_graph(self) -> bool:
        """Whether there is a `graph`. A new `OnnxModel()` has none until one is assigned."""
        return ABSENT not in self._model.graph.meta

    @property
    def graph(self) -> Graph | None:
        """The graph, whose edits are the model's; None unless `has_graph`."""
        if self._graph is None and self.has_graph:
            self._graph = Graph(self._model.graph)
            self._graph._model = self._model
        return self._graph

    @graph.setter
    def graph(self, graph: Graph | ir.Graph | None) -> None:
        if graph is None:
            self._model.graph, self._graph = _no_graph(self.opset_imports), None
            return
        graph = _editable(graph)
        for domain, version in self.opset_imports.items():
            graph.opset_versions.setdefault(domain, version)
        self._model.functions.update(graph._model.functions)
        self._model.graph, self._graph, graph._model = graph.ir_graph, graph, self._model

    def inputs(self) -> list[TensorSpec]:
        """The inputs that must be fed, in order: those with an initializer are not listed."""
        return [spec_of(value) for value in self._model.graph.inputs if not value.is_initializer()]

    def outputs(self) -> list[TensorSpec]:
        """What the model declares for each output, in order."""
        return [spec_of(value) for value in self._model.graph.outputs]

    @_forking.postponed()
    def compile(self, options: CompileOptions | None = None) -> ModelGraph:
        """Check the model and give a ModelGraph of it. Neither sees later changes to the other.

        The graph is not yet optimized, and runs only after `finalize`. An invalid model is INVALID_ARGUMENT, and one
        past a limit is RESOURCE_EXHAUSTED.
        """
        options = CompileOptions() if options is None else options
        if not isinstance(options, CompileOptions):
            raise invalid(f"compile takes a CompileOptions, not {type(options).__name__}")
        model = prepare(self._model, options.outputs)
        keep_last_position(model, options.last_position)
        return ModelGraph(model, options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model atomically, in the format that the extension names. The model's own file may be the target.

        Weights past 1.875 GiB in all go to `PATH.data`, or to a numbered name if the model that is replaced uses that
        one. The data file must stay beside the model.
        """
        save_model(prepare_for_saving(self._model), path)


def _editable(graph: Graph | ir.Graph) -> Graph:
    if not isinstance(graph, Graph | ir.Graph):
        raise invalid(f"expected a Graph or an onnx_ir.Graph, not {type(graph).__name__}")
    return graph if isinstance(graph, Graph) else Graph(graph)


def _no_graph(opsets: Mapping[str, int] | None = None) -> ir.Graph:
    graph = ir.Graph([], [], nodes=[], opset_imports=dict(opsets or {}))
    graph.meta[ABSENT] = True
    return graph


def _unpickle(*parts: Any) -> OnnxModel:
    return OnnxModel._holding(restore_model(*parts))
