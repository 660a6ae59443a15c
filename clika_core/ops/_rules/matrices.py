"""Matrix products."""

from clika_core._ir.dims import Shape
from clika_core.ops._context import Context, Fact, Inferred, check, common_type, result, rule


def product_shape(c: Context, a: Shape, b: Shape) -> Shape:
    check(len(a) > 0 and len(b) > 0, "a matrix product takes no scalars")
    c.require_equal(a[-1], b[-2 if len(b) > 1 else 0], f"the inner sizes of [{c.show(*a)}] and [{c.show(*b)}]")
    return (*c.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


@rule("MatMul")
def matmul(c: Context, a: Fact, b: Fact) -> Inferred:
    return result(common_type(a, b), product_shape(c, a.shape, b.shape))


@rule("Gemm")
def gemm(
    c: Context,
    a: Fact,
    b: Fact,
    bias: Fact | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Inferred:
    check(b.rank == 2, f"B must have rank 2, found rank {b.rank}")
    left = (*a.shape[:-2], *reversed(a.shape[-2:])) if transA else a.shape
    shape = product_shape(c, left, b.shape[:: -1 if transB else 1])
    c.broadcast_to(bias, shape)
    transposed = bool(transA) and a.rank > 1, bool(transB)
    return result(common_type(a, b, bias), shape, alpha=alpha, beta=beta, transposed=transposed)
