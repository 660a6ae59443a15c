"""The small fields that many ONNX messages share: text, metadata, opset imports and types."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import onnx
import onnx_ir as ir

from clika_core import _limits
from clika_core._errors import invalid, unsupported
from clika_core._frontend.files.traversal import over_limit

# The key, in `meta`, of a message that holds the fields which nothing here reads, so that a save gives them back.
UNREAD = "clika.unread"


@attrs.define(unsafe_hash=True)
class MapType:
    """ONNX's map type, which onnx_ir lacks. A value's shape describes the map's values, as it does for a sequence."""

    key_type: ir.DataType
    elem_type: Any
    denotation: str | None = attrs.field(default=None, eq=False)

    @property
    def dtype(self) -> ir.DataType | None:
        return self.elem_type.dtype


def text(field: str | bytes) -> str:
    """A string field. Protobuf gives bytes for one that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def read_metadata(entries: Sequence[onnx.StringStringEntryProto]) -> dict[str, str] | None:
    return {text(entry.key): text(entry.value) for entry in entries[:]} if entries else None


def write_notes(proto: Any, source: Any) -> None:
    """Give a message the doc string and the metadata of its onnx_ir counterpart."""
    if source.doc_string:
        proto.doc_string = source.doc_string
    for key, value in source.metadata_props.items():
        proto.metadata_props.add(key=key, value=value)


def merge_opsets(imports: Iterable[tuple[str, int]]) -> dict[str, int]:
    """One version for each domain, the highest. ONNX's own domain has two spellings, of which "" is kept."""
    opsets: dict[str, int] = {}
    for spelling, version in imports:
        domain = "" if spelling == "ai.onnx" else spelling
        opsets[domain] = max(version, opsets.get(domain, version))
    return opsets


def set_opsets(graph: ir.Graph, versions: Mapping[str, int]) -> None:
    """Replace a graph's opset imports, inside the dict that its model shares."""
    if not isinstance(versions, Mapping):
        raise invalid(f'opset imports map each domain to a version, as in {{"": 21}}, not {versions!r}')
    merged = merge_opsets(versions.items())
    graph.opset_imports.clear()
    graph.opset_imports.update(merged)


def read_element_type(code: int, owner: str) -> ir.DataType:
    try:
        return ir.DataType(code)
    except ValueError:
        refuse = invalid if code < 0 else unsupported
        raise refuse(f"{owner} has the element type {code}, which onnx {onnx.__version__} does not define") from None


def check_rank(rank: int, owner: str) -> None:
    if rank > _limits.MAX_RANK:
        raise over_limit(f"the rank of {owner}", rank, _limits.MAX_RANK)


def read_type(proto: onnx.TypeProto, owner: str) -> tuple[Any, ir.Shape | None]:
    """A type and the shape of its innermost tensor; None for whichever is not given."""
    kind, denotation = proto.WhichOneof("value"), text(proto.denotation) or None
    if kind in ("tensor_type", "sparse_tensor_type"):
        tensor = getattr(proto, kind)
        shape = _read_shape(tensor.shape, owner) if tensor.HasField("shape") else None
        if not tensor.elem_type:
            return None, shape
        make = ir.TensorType if kind == "tensor_type" else ir.SparseTensorType
        return make(read_element_type(tensor.elem_type, owner), denotation=denotation), shape
    if kind in ("sequence_type", "optional_type", "map_type"):
        container = getattr(proto, kind)
        element, shape = read_type(container.value_type if kind == "map_type" else container.elem_type, owner)
        element = element or ir.TensorType(ir.DataType.UNDEFINED)
        if kind == "map_type":
            return MapType(read_element_type(container.key_type, owner), element, denotation), shape
        return (ir.SequenceType if kind == "sequence_type" else ir.OptionalType)(element, denotation=denotation), shape
    return (ir.serde.deserialize_type_proto_for_type(proto) if kind else None), None


def _read_shape(proto: onnx.TensorShapeProto, owner: str) -> ir.Shape:
    check_rank(len(proto.dim), owner)
    dims = [dim.dim_value if dim.HasField("dim_value") else text(dim.dim_param) or None for dim in proto.dim]
    return ir.Shape(dims, denotations=[text(dim.denotation) or None for dim in proto.dim], frozen=True)


def write_type(proto: onnx.TypeProto, kind: Any, shape: ir.Shape | None) -> None:
    if kind is not None and kind.denotation:
        proto.denotation = kind.denotation
    if isinstance(kind, MapType):
        proto.map_type.key_type = kind.key_type
        write_type(proto.map_type.value_type, kind.elem_type, shape)
    elif isinstance(kind, ir.SequenceType):
        write_type(proto.sequence_type.elem_type, kind.elem_type, shape)
    elif isinstance(kind, ir.OptionalType):
        write_type(proto.optional_type.elem_type, kind.elem_type, shape)
    elif kind is not None:
        ir.serde.serialize_type_into(proto, kind)
        if shape is not None:
            ir.serde.serialize_shape_into(proto, shape)
