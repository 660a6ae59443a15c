"""Folders in ONNX's test layout: model.onnx beside test_data_set_N/input_N.pb and output_N.pb."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from clika_core._errors import ClikaError, Status
from clika_core.conformance._cases import Case, Settings
from clika_core.conformance._comparison import Tolerance, require
from clika_core.conformance._outputs import DataSet, ExpectedOutputs

_ONNX_TOLERANCES = {"rtol": 1e-3, "atol": 1e-7}


def cases(root: Path) -> Iterator[Case]:
    """The case that is this folder, or those anywhere below it."""
    root = root.resolve()
    models = sorted(root.rglob("model.onnx"))
    if not models:
        raise ClikaError(Status.NOT_FOUND, f"no model.onnx in {root} or below it")
    for model in models:
        name = model.parent.relative_to(root.parent).as_posix()
        yield Case(f"folder/{name}", functools.partial(_check, model))


def _check(model: Path, settings: Settings) -> None:
    """Reads the files itself, so that a broken one costs one case."""
    graph = onnx.load(model, load_external_data=False).graph
    data_sets = [_data_set(folder, graph) for folder in _numbered(model.parent, "test_data_set_*")]
    require(data_sets, f"{model.parent} has no test_data_set_0 to check the model with")
    own = model.with_name("data.json")
    tolerances = _ONNX_TOLERANCES | (json.loads(own.read_bytes()) if own.exists() else {})
    ExpectedOutputs(model, data_sets, Tolerance(tolerances["rtol"], tolerances["atol"]))(settings)


def _data_set(folder: Path, graph: onnx.GraphProto) -> DataSet:
    """A file feeds the input that it names, or else the one at its position."""
    defaulted = {tensor.name for tensor in graph.initializer}
    declared = sorted(graph.input, key=lambda value: value.name in defaulted)
    inputs = {}
    for path, value in zip(_numbered(folder, "input_*.pb"), declared, strict=False):
        name, given = _read(path, value.type)
        inputs[name if any(name == other.name for other in declared) else value.name] = given
    outputs = zip(_numbered(folder, "output_*.pb"), graph.output, strict=False)
    return DataSet(inputs, [_read(path, value.type)[1] for path, value in outputs])


def _numbered(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(pattern), key=lambda path: [*map(int, re.findall(r"\d+", path.name))])


def _read(path: Path, declared: onnx.TypeProto) -> tuple[str, Any]:
    readers: dict[str | None, tuple[Any, Any]] = {
        "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
        "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
        "map_type": (onnx.MapProto, numpy_helper.to_dict),
    }
    tensor_reader = onnx.TensorProto, functools.partial(numpy_helper.to_array, base_dir=str(path.parent))
    message, convert = readers.get(declared.WhichOneof("value"), tensor_reader)
    proto = message.FromString(path.read_bytes())
    return proto.name, _with_array_values(convert(proto))


def _with_array_values(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_array_values(item) for item in value]
    if isinstance(value, dict):
        return {key.decode() if isinstance(key, bytes) else key: np.asarray(item) for key, item in value.items()}
    return value
