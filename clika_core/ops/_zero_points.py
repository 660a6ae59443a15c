"""Integer matrix work. Kernels multiply uint8 by int8; the zero points come off the sums afterwards."""

import attrs
import numpy as np

from clika_core._ir import dims
from clika_core._ir.loops.products import convolve, product
from clika_core._ir.loops.tensor import Quantized, Tensor
from clika_core._ir.windows import Window
from clika_core.ops._padding import padded

#: So many products of two bytes, less their zero points, always fit int32.
DEEPEST_SUM = (2**31 - 1) // 255**2


def as_operands(x: Tensor, w: Tensor, filter_axis: int) -> tuple[Quantized, Quantized] | None:
    """The integers behind activations with one scale and weights with one for each filter, if that is what they are."""
    left, right = x.quantized, w.quantized
    if left is None or right is None or x.dtype != np.float32 or right.integers.constant() is None:
        return None
    if any(parts.integers.dtype not in (np.uint8, np.int8) for parts in (left, right)):
        return None
    # The model's own sums are floats, which would not wrap.
    if dims.static(dims.product(w.shape)) > DEEPEST_SUM * dims.static(w.shape[filter_axis]):
        return None
    others = (dim for p in (right.scale, right.zero) for axis, dim in enumerate(p.shape) if axis != filter_axis)
    return (left, right) if left.scale.rank == left.zero.rank == 0 and all(dim == 1 for dim in others) else None


def weights_of(w: Tensor) -> Tensor:
    """Quantized constants as floats, computed once; anything else as it is."""
    if w.quantized is None:
        return w
    integers, scale, zero = (part.constant() for part in attrs.astuple(w.quantized, recurse=False))
    if integers is None or scale is None or zero is None:
        return w
    real = (integers.astype(np.int64) - zero).astype(np.float32) * scale.astype(np.float32)
    return w.builder.constant(real).cast(w.dtype)


def _shifted(zero: Tensor, amount: int) -> Tensor:
    array = zero.constant()
    return zero.cast(np.int32) + amount if array is None else zero.builder.constant(array.astype(np.int32) + amount)


def _unsigned(x: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
    return (x, zero.cast(np.int32)) if x.dtype == np.uint8 else (x.cast(np.uint8) ^ 128, _shifted(zero, 128))


def _signed(w: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
    if w.dtype == np.int8:
        return w, _shifted(zero, 0)
    array = w.constant()
    flipped = (w ^ 128).cast(np.int8) if array is None else w.builder.constant((array ^ 128).view(np.int8))
    return flipped, _shifted(zero, -128)


def _sums(x: Tensor, axes: list[int] | range) -> Tensor:
    if (array := x.constant()) is not None:
        return x.builder.constant(array.sum(tuple(axes), np.int32, keepdims=True))
    return x.builder.store(x.cast(np.int32).reduce("sum", axes))


def _is_zero(zero: Tensor) -> bool:
    return (array := zero.constant()) is not None and not array.any()


def centred_product(x: Tensor, y: Tensor, x_zero: Tensor, y_zero: Tensor) -> Tensor:
    """(x - x_zero) @ (y - y_zero) in int32."""
    (x, x_zero), (y, y_zero) = _unsigned(x, x_zero), _signed(y, y_zero)
    x = x.builder.store(x)
    column_sums = _sums(y, [y.rank - 2]) - y_zero * x.shape[-1]
    row_sums = None if _is_zero(y_zero) else _sums(x, [x.rank - 1])
    sums = product(x, y) - x_zero * column_sums
    return sums if row_sums is None else sums - y_zero * row_sums


def centred_convolution(
    x: Tensor, w: Tensor, x_zero: Tensor, w_zero: Tensor, windows: tuple[Window, ...], group: int
) -> Tensor:
    """The convolution of (x - x_zero) with (w - w_zero) in int32, in the shape of the node's output."""
    b, sizes = x.builder, x.builder.shape[2:]
    (x, x_zero), (w, w_zero) = _unsigned(x, x_zero), _signed(w, w_zero)
    padding = x_zero.expr.payload if x_zero.expr.op == "const" else None
    if padding is None:
        shape = (*x.shape[:2], *(n + w.before + w.after for n, w in zip(x.shape[2:], windows, strict=True)))
        x = padded(b, x, (0, 0, *(window.before for window in windows)), shape, x_zero.cast(np.uint8))
        windows, padding = tuple(attrs.evolve(window, before=0, after=0) for window in windows), 0
    filter_sums = (_sums(w, range(1, w.rank)) - w_zero * dims.product(w.shape[1:])).along(1, x.rank)
    correction = x_zero * filter_sums
    if not _is_zero(w_zero):
        ones = b.constant(np.ones((group, *map(dims.static, w.shape[1:])), np.int8))
        counts = [1, w.shape[0] // group, *[1] * len(sizes)]
        window_sums = convolve(x, ones, windows, group, sizes, padding).repeat(counts, each=True)
        correction = correction + w_zero.along(1, x.rank) * window_sums
    return convolve(x, w, windows, group, sizes, padding) - correction
