"""Matrix products."""

import attrs

from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.products import product, summed_product
from clika_core._ir.loops.tensor import Tensor
from clika_core.ops._lowerings.registry import lowering, unless_float, unless_number
from clika_core.ops._quantization import as_operands, centred_product, weights_of


@lowering("MatMul", family="kernel", declines=unless_number)
def matmul(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    x = x.reshape((1, *x.shape)) if x.rank == 1 else x
    y = y.reshape((*y.shape, 1)) if y.rank == 1 else y
    if x.dtype.kind in "iu":
        return summed_product(x, y).reshape(b.shape)
    if y.rank == 2 and (operands := as_operands(x, y, filter_axis=1)):
        left, right = operands
        sums = centred_product(left.integers, right.integers, left.zero, right.zero)
        return (sums.cast(x.dtype) * (left.scale * right.scale)).reshape(b.shape)
    if y.constant() is not None or y.quantized is not None:
        return product(x, weights_of(y)).reshape(b.shape)
    # Attention scales its queries and keys; scaling the product instead leaves those as views.
    (x, x_factor), (y, y_factor) = _unscaled(x), _unscaled(y)
    return (product(x, y) * (x_factor * y_factor)).reshape(b.shape)


@lowering("Gemm", family="kernel", declines=unless_float)
def gemm(
    b: Builder,
    x: Tensor,
    y: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transposed: tuple[bool, bool],
) -> Tensor:
    x, y = (matrix.move_axis(-1, -2) if turn else matrix for matrix, turn in zip((x, y), transposed, strict=True))
    result = matmul(b, x, y) * alpha
    return result if bias is None or beta == 0 else result + weights_of(bias) * beta


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    if x.expr.op in ("mul", "div") and x.expr.args[1].op == "const":
        inner, factor = x.expr.args[0], x.expr.args[1].payload
        if 2**-10 <= abs(factor) <= 2**10:
            return attrs.evolve(x, expr=inner, quantized=None), factor if x.expr.op == "mul" else 1 / factor
    return x, 1.0
