"""The session options that change a model, or save it. This module imports onnx, so it is itself imported on demand."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from clika_core import ModelGraph, OnnxModel
from clika_core._errors import Status
from clika_core._frontend.files.external import ExternalData
from clika_core._frontend.files.mapping import Contents
from clika_core._frontend.files.reading import read_model
from clika_core._frontend.files.sources import Locate, beside
from clika_core._frontend.files.traversal import graphs_within
from clika_core._frontend.files.writing import DataFile, dump_model, save_model
from clika_core._frontend.model.preparation import prepare_for_saving
from clika_core._types import Array
from clika_core.ort import _keys
from clika_core.ort._errors import Fail, InvalidArgument
from clika_core.ort._options import ModelEdits
from clika_core.ort._value_layout import transpose_value_caches


def open_edited(source: str | bytes, edits: ModelEdits, entries: Mapping[str, str]) -> OnnxModel:
    arrays = {name: value.numpy().copy() for name, value in edits.external_initializers.items()}
    shared = {name: value.numpy() for name, value in edits.shared_initializers.items()}
    supplied = functools.partial(_SuppliedData, shared | arrays, edits.external_files, entries.get(_keys.DATA_FOLDER))
    model = read_model(source, supplied)
    _check_external_initializers(model.graph, arrays)
    _replace_constants(model.graph, arrays | shared)
    _fix_sizes(model.graph, edits)
    if entries.get(_keys.STRICT_INFERENCE) == "1":
        _check_declared_shapes(model)
    if entries.get(_keys.VALUE_LAYOUT) == "BNHS":
        transpose_value_caches(model)
    return OnnxModel._holding(model)


def save_optimized(graph: ModelGraph, path: str, entries: Mapping[str, str]) -> None:
    name, min_bytes = entries.get(_keys.SAVED_DATA_FILE), int(entries.get(_keys.SAVED_DATA_MIN_BYTES, 1024))
    save_model(prepare_for_saving(graph.model), path, DataFile(name, min_bytes) if name else None)


class _SuppliedData(ExternalData):
    """Takes a tensor's data from the caller's arrays, else from files in memory, else from files in `folder`."""

    def __init__(
        self,
        arrays: Mapping[str, Array],
        files: Mapping[str, memoryview],
        folder: str | None,
        own_bytes: Contents,
        locate: Locate | None,
    ) -> None:
        super().__init__(own_bytes, beside(Path(folder, "model.onnx")) if folder else locate)
        self._arrays, self._files = arrays, files

    def read(self, proto: onnx.TensorProto, size: int) -> Array:
        if (array := self._arrays.get(proto.name)) is None:
            return super().read(proto, size)
        _check_fits(proto.name, array, ir.DataType(proto.data_type), tuple(proto.dims))
        return array

    def _open(self, location: str, owner: str) -> Contents:
        return bytes(self._files[location]) if location in self._files else super()._open(location, owner)


def _check_fits(name: str, array: Array, dtype: ir.DataType, shape: tuple[int, ...]) -> None:
    if (array.dtype, array.shape) != (dtype.numpy(), shape):
        wanted, found = f"{dtype.numpy()}{list(shape)}", f"{array.dtype}{list(array.shape)}"
        raise Fail(
            f"the initializer {name!r} is {wanted}, but the value given for it is {found}", Status.FAILED_PRECONDITION
        )


def _check_external_initializers(graph: ir.Graph, arrays: Mapping[str, Array]) -> None:
    stored = {name: value.const_value for inner in graphs_within(graph) for name, value in inner.initializers.items()}
    for name, array in arrays.items():
        if (tensor := stored.get(name)) is None:
            raise Fail(f"add_external_initializers names {name!r}, which is no initializer of the model")
        _check_fits(name, array, tensor.dtype, tuple(tensor.shape.numpy()))


def _replace_constants(graph: ir.Graph, arrays: Mapping[str, Array]) -> None:
    """To ONNX Runtime, the result of a Constant node is an initializer too."""
    for inner in graphs_within(graph):
        constants = [value for node in inner if node.op_type == "Constant" for value in node.outputs]
        for value in (*inner.initializers.values(), *constants):
            name = value.name or ""
            if name not in arrays or (old := ir.convenience.get_const_tensor(value)) is None:
                continue
            array = arrays[name]
            _check_fits(name, array, old.dtype, array.shape)
            if (node := value.producer()) is None:
                value.const_value = ir.Tensor(array, old.dtype)
            else:
                node.attributes.clear()
                node.attributes.add(ir.AttrTensor("value", ir.Tensor(array, old.dtype)))


def _fix_sizes(graph: ir.Graph, edits: ModelEdits) -> None:
    """The outputs follow, where they name an input's axis."""
    fixed: dict[str | None, int] = {}
    for value in graph.inputs:
        if (shape := value.shape) is not None:
            value.shape = shape.copy()
            for axis, dim in enumerate(shape):
                if (size := _size_asked_for(value, axis, edits)) is not None:
                    value.shape[axis] = size
                    if isinstance(dim, ir.SymbolicDim) and dim.value:
                        fixed[dim.value] = size
    for value in graph.outputs:
        if value.shape is not None and not value.is_graph_input():
            value.shape = ir.Shape([dim if isinstance(dim, int) else fixed.get(dim.value, dim) for dim in value.shape])


def _size_asked_for(value: ir.Value, axis: int, edits: ModelEdits) -> int | None:
    assert value.shape is not None
    dim, denotation = value.shape[axis], value.shape.get_denotation(axis) or ""
    declared = dim if isinstance(dim, int) else edits.sizes_by_name.get(dim.value or "")
    candidates = (declared, edits.sizes_by_denotation.get(denotation.lower()))
    sizes = {size for size in candidates if size is not None and size >= 0}
    if len(sizes) > 1:
        raise InvalidArgument(f"axis {axis} of the input {value.name!r} is given the conflicting sizes {sorted(sizes)}")
    return sizes.pop() if sizes else None


def _check_declared_shapes(model: ir.Model) -> None:
    skeleton, _ = dump_model(model)
    try:
        onnx.shape_inference.infer_shapes(skeleton, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise Fail(f"{_keys.STRICT_INFERENCE} is set, and: {' '.join(str(error).split())}") from None
