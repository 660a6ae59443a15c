"""A model's inputs, outputs, metadata and placement, in ONNX Runtime's words. Plain tensors need no onnx for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from clika_core._types import TensorSpec

if TYPE_CHECKING:
    import onnx_ir as ir

#: ONNX's names for element types, where they are not numpy's without the underscore.
_ELEMENT_NAMES = {
    "float32": "float",
    "float64": "double",
    "object": "string",
    "float4_e2m1fn": "float4e2m1",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
    "float8_e8m0fnu": "float8e8m0",
}


@attrs.frozen
class NodeArg:
    """An input or output. `type` is a name such as `tensor(float)` or `seq(map(int64,tensor(float)))`."""

    name: str
    type: str
    _shape: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        """A number, a name or None for each axis. It is a new list each time, since clients fill in the sizes."""
        return list(self._shape)


@attrs.frozen
class ModelMetadata:
    """The descriptive fields of a model's file. One that is not set is "" or 0."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@attrs.frozen
class OrtEpAssignedNode:
    """A node of the optimized graph."""

    name: str
    domain: str
    op_type: str


@attrs.frozen
class OrtEpAssignedSubgraph:
    """Consecutive nodes that run on the provider `ep_name`."""

    ep_name: str
    _nodes: tuple[OrtEpAssignedNode, ...]

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        """In the graph's order."""
        return list(self._nodes)


def node_args(specs: Sequence[TensorSpec], declarations: Callable[[], Sequence[ir.Value]]) -> list[NodeArg]:
    """`declarations` is called only for a container, whose type a TensorSpec does not give in full."""
    if all(spec.kind == "tensor" for spec in specs):
        return [NodeArg(spec.name, tensor_type_name(spec.dtype), _sizes(spec)) for spec in specs]
    by_name = {value.name: value for value in declarations()}
    return [declared_node_arg(by_name[spec.name]) for spec in specs]


def declared_node_arg(value: ir.Value) -> NodeArg:
    from clika_core._frontend.files.specs import spec_of

    spec = spec_of(value)
    return NodeArg(spec.name, _type_name(value.type), () if spec.kind in ("sequence", "map") else _sizes(spec))


def _sizes(spec: TensorSpec) -> tuple[int | str | None, ...]:
    return tuple(name if size < 0 else size for size, name in zip(spec.dims or (), spec.dim_names, strict=True))


def metadata_of(model: ir.Model) -> ModelMetadata:
    return ModelMetadata(
        producer_name=model.producer_name or "",
        graph_name=model.graph.name or "",
        domain=model.domain or "",
        description=model.doc_string or "",
        graph_description=model.graph.doc_string or "",
        version=model.model_version or 0,
        custom_metadata_map=dict(model.metadata_props),
    )


def tensor_type_name(dtype: np.dtype | None) -> str:
    name = "undefined" if dtype is None else dtype.name
    return f"tensor({_ELEMENT_NAMES.get(name, name.replace('_', ''))})"


def _type_name(declared: Any) -> str:
    import onnx_ir as ir

    if hasattr(declared, "key_type"):
        return f"map({declared.key_type.name.lower()},{_type_name(declared.elem_type)})"
    if isinstance(declared, ir.SequenceType | ir.OptionalType):
        container = "seq" if isinstance(declared, ir.SequenceType) else "optional"
        return f"{container}({_type_name(declared.elem_type)})"
    return tensor_type_name(declared.dtype.numpy() if declared and declared.dtype else None)


def onnx_type(given: Any) -> ir.DataType:
    """From a numpy type, or from ONNX's number for a type."""
    import onnx_ir as ir

    return ir.DataType(given) if isinstance(given, int) else ir.DataType.from_numpy(np.dtype(given))


def numpy_type(given: Any) -> np.dtype:
    """From a numpy type, or from ONNX's number for a type."""
    return onnx_type(given).numpy() if isinstance(given, int) else np.dtype(given)
