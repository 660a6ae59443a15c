"""A value's declared type and shape as a TensorSpec."""

from typing import Any

import onnx_ir as ir

from clika_core._frontend.files.fields import MapType
from clika_core._types import TensorSpec

_KINDS: dict[type, str] = {ir.SequenceType: "sequence", ir.OptionalType: "optional", MapType: "map"}


def spec_of(value: ir.Value) -> TensorSpec:
    """What the model declares. `kind` is the outermost container; `dtype` and `dims` describe the innermost tensor."""
    name, kind = value.name or "", _KINDS.get(type(value.type), "tensor")
    dtype = value.dtype.numpy() if value.dtype else None
    if value.shape is None:
        return TensorSpec(name, dtype, None, kind=kind)
    dims: Any = [dim if isinstance(dim, int) and dim >= 0 else TensorSpec.DYNAMIC_DIM for dim in value.shape]
    names: Any = [None if isinstance(dim, int) else dim.value or None for dim in value.shape]
    return TensorSpec(name, dtype, dims, names, kind)
