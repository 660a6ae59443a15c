"""A model's inputs, outputs and metadata, in ONNX Runtime's words."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np
import onnx_ir as ir

from clika_core._frontend.files.fields import MapType
from clika_core._frontend.files.specs import spec_of
from clika_core._frontend.model.onnx_model import OnnxModel

_CONTAINERS: dict[type, str] = {ir.SequenceType: "seq", ir.OptionalType: "optional"}


@attrs.frozen
class NodeArg:
    """An input or output. A size in its shape is an int, a name, or None."""

    name: str
    type: str
    _shape: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time, since clients fill in the dynamic sizes."""
        return list(self._shape)


@attrs.frozen
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def node_arg(value: ir.Value) -> NodeArg:
    spec = spec_of(value)
    is_tensor = not isinstance(value.type, ir.SequenceType | MapType)
    sizes = zip(spec.dims or (), spec.dim_names, strict=True) if is_tensor else ()
    return NodeArg(spec.name, type_name(value.type), tuple(name if size < 0 else size for size, name in sizes))


def metadata_of(model: OnnxModel) -> ModelMetadata:
    graph = model.graph
    assert graph is not None
    return ModelMetadata(
        producer_name=model.producer_name,
        graph_name=graph.name or "",
        domain=model.domain,
        description=model.doc_string,
        graph_description=graph.doc_string or "",
        version=model.model_version,
        custom_metadata_map=dict(model.metadata),
    )


def type_name(declared: Any) -> str:
    """Such as `tensor(float)` or `seq(map(int64,tensor(float)))`."""
    if isinstance(declared, MapType):
        return f"map({declared.key_type.name.lower()},{type_name(declared.elem_type)})"
    if container := _CONTAINERS.get(type(declared)):
        return f"{container}({type_name(declared.elem_type)})"
    return f"tensor({(ir.DataType.UNDEFINED if declared is None else declared.dtype).name.lower()})"


def element_type(given: Any) -> np.dtype:
    """From a numpy type, or from ONNX's number for a type."""
    return ir.DataType(given).numpy() if isinstance(given, int) else np.dtype(given)
