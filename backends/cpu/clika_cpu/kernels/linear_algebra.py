"""Matrix products and determinants."""

import math

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import require_broadcast, require_rank, require_same_type, require_shape
from clika_cpu.kernels.numerics import is_half, rounds_once, rounds_once_but_for_weights, widened
from clika_cpu.kernels.registry import kernel

# Half-precision weights are widened in panels of about this many, so that the whole never exists as float32.
PANEL_ELEMENTS = 1 << 18


@kernel("MatMul", half_weights=(1,))
def matmul(a: Array, b: Array) -> Array:
    if b.ndim < 2 or b.size <= PANEL_ELEMENTS or not is_half(b.dtype):
        return _product(a, b)
    wide, step = widened(a), max(PANEL_ELEMENTS * b.shape[-1] // b.size, 1)
    panels = [_product(wide, b[..., start : start + step]) for start in range(0, b.shape[-1], step)]
    return np.concatenate(panels, -1).astype(a.dtype, copy=False)


@rounds_once
def _product(a: Array, b: Array) -> Array:
    require_same_type(a, b)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise invalid(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    if b.ndim == 2:
        # One tall product is faster than the many that numpy would make.
        return (a.reshape(math.prod(a.shape[:-1]), len(b)) @ b).reshape(*a.shape[:-1], b.shape[1])
    # numpy leaves BLAS for a slow loop of its own on some strides.
    return np.ascontiguousarray(a) @ np.ascontiguousarray(b)


@kernel("Gemm", half_weights=(1,))
@rounds_once_but_for_weights
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    require_same_type(a, c)
    if b.ndim != 2:
        raise invalid(f"B must be a matrix, found shape {list(b.shape)}")
    product = _scaled(matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b), alpha)
    if c is None:
        return product
    require_broadcast("C", c, product.shape)
    return product + _scaled(c, beta) if beta else product


def _scaled(x: Array, factor: float) -> Array:
    """A whole factor is applied in the type of `x`, so that integers stay exact."""
    if factor == 1:
        return x
    return x * (np.array(factor).astype(x.dtype) if float(factor).is_integer() else factor)


@kernel("GroupedMatMul", half_weights=(1,))
@rounds_once_but_for_weights
def grouped_matmul(x: Array, weights: Array, groups: Array, bias: Array | None = None, *, transB: int = 0) -> Array:
    if (x.ndim, weights.ndim, groups.ndim) != (2, 3, 2):
        raise invalid(f"the inputs must have ranks 2, 3 and 2, found {x.ndim}, {weights.ndim} and {groups.ndim}")
    weights = weights.mT if transB else weights
    count, depth, width = weights.shape
    require_shape("the input", x, [len(groups), depth])
    result = np.empty((*groups.shape, width), x.dtype)
    for group in np.unique(groups):
        if not 0 <= group < count:
            raise invalid(f"group index {group} is out of range for {count} groups")
        tokens, slots = np.nonzero(groups == group)
        result[tokens, slots] = matmul(x[tokens], weights[group])
    if bias is None:
        return result
    require_shape("bias", bias, [count, width])
    return result + bias[groups]


@kernel("Einsum")
@rounds_once
def einsum(*operands: Array, equation: str) -> Array:
    require_same_type(*operands)
    equation = equation.replace(" ", "")
    terms, arrow, output = equation.partition("->")
    if not (arrow and "..." in terms and "..." not in output):
        return np.einsum(equation, *operands, optimize=len(operands) > 1)
    # numpy refuses to sum over an ellipsis, so it is kept and summed afterwards.
    kept = np.einsum(f"{terms}->...{output}", *operands, optimize=len(operands) > 1)
    return kept.sum(tuple(range(kept.ndim - len(output))))


@kernel("Det")
@rounds_once
def determinant(x: Array) -> Array:
    require_rank("the input", x, 2)
    require_shape("the input", x, [*x.shape[:-1], x.shape[-2]])
    return np.linalg.det(x)
