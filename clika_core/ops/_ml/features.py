"""Arithmetic on rows of features."""

import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import product
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, equal, sqrt, where
from clika_core._plugins.operators import Operator
from clika_core._types import Array
from clika_core.ops._context import Context, Fact, Inferred, only_floats, only_integers, result
from clika_core.ops._ml import DOMAIN


def infer_array_feature_extractor(c: Context, x: Fact, indices: Fact) -> Inferred:
    only_integers(indices)
    if x.rank == 0 or not (c.sound or c.try_at_most(1, x.shape[-1])):
        raise Undecided
    return result(x.dtype, (*(x.shape[:-1] or (1,)), product(indices.shape)))


def lower_array_feature_extractor(b: Builder, x: Tensor, indices: Tensor) -> Tensor:
    x, last = x.reshape((*b.shape[:-1], x.shape[-1])), len(b.shape) - 1
    return b.take(x, {last: b.checked(indices, x.shape[last], from_end=False).along(last, x.rank)}, b.shape)


def infer_normalizer(c: Context, x: Fact, *, norm: str = "MAX") -> Inferred:
    only_floats(x)
    if x.rank == 0 or norm not in ("MAX", "L1", "L2"):
        raise Undecided
    return result(np.float32, x.shape, norm=norm)


def lower_normalizer(b: Builder, x: Tensor, *, norm: str) -> Tensor:
    axes = [x.rank - 1]
    if norm == "MAX":
        divisor = x.reduce("max", axes)
    else:
        divisor = abs(x).reduce("sum", axes) if norm == "L1" else sqrt((x * x).reduce("sum", axes))
    return x / where(equal(divisor, 0), 1, divisor)


def infer_scaler(
    c: Context, x: Fact, *, offset: tuple[float, ...] = (0.0,), scale: tuple[float, ...] = (1.0,)
) -> Inferred:
    only_floats(x)
    if not all(len(values) == 1 or (x.rank and c.try_equal(x.shape[-1], len(values))) for values in (offset, scale)):
        raise Undecided
    return result(np.float32, x.shape, offset=np.array(offset, np.float32), scale=np.array(scale, np.float32))


def lower_scaler(b: Builder, x: Tensor, *, offset: Array, scale: Array) -> Tensor:
    return (x - b.constant(offset.squeeze()).cast(x.dtype)) * b.constant(scale.squeeze()).cast(x.dtype)


OPERATORS = [
    Operator(
        "ArrayFeatureExtractor",
        domain=DOMAIN,
        shape=infer_array_feature_extractor,
        lower=lower_array_feature_extractor,
        fuses_as="view",
    ),
    Operator("Normalizer", domain=DOMAIN, shape=infer_normalizer, lower=lower_normalizer, fuses_as="reduce"),
    Operator("Scaler", domain=DOMAIN, shape=infer_scaler, lower=lower_scaler),
]
