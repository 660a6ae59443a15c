"""Conversions between element types."""

from typing import Any

import ml_dtypes
import numpy as np

from clika_core._element_types import TYPE_CODES, element_type
from clika_core._errors import invalid
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, clamp
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, result
from clika_core.ops._upgrading import Rewrite


def upgrade_cast(rewrite: Rewrite) -> None:
    name = rewrite.take("to")
    if name not in TYPE_CODES:
        raise invalid(f"{rewrite.node}: {name!r} is not the name of an ONNX element type")
    rewrite.attributes["to"] = TYPE_CODES[name]


def infer_cast(c: Context, x: Fact, *, to: int, **rounding: Any) -> Inferred:
    return result(element_type(to), x.shape, dtype=element_type(to), **rounding)


def lower_cast(b: Builder, x: Tensor, *_: Tensor, dtype: np.dtype, saturate: int = 1, round_mode: Any = "up") -> Tensor:
    if saturate and dtype.name.startswith("float") and dtype.itemsize == 1 and x.dtype != dtype:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = clamp(x if x.dtype == np.float64 else x.cast(np.float32), -largest, largest)
    return x.cast(dtype)


def infer_cast_like(c: Context, x: Fact, like: Fact, **rounding: Any) -> Inferred:
    return result(like.dtype, x.shape, dtype=like.dtype, **rounding)


OPERATORS = [
    Operator("Cast", upgrades={6: upgrade_cast}, shape=infer_cast, lower=lower_cast),
    Operator("CastLike", shape=infer_cast_like, lower=lower_cast),
]
