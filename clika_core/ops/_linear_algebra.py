"""Matrix products, and Einsum as diagonals, sums and matrix products from left to right.

In Einsum, a label is a letter, or for an axis under an ellipsis its distance from the ellipsis's end.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import attrs

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.products import product, summed_product
from clika_core._ir.loops.tensor import Tensor
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, check, common_type, result
from clika_core.ops._declining import unless_float, unless_number
from clika_core.ops._upgrading import drop_hints
from clika_core.ops._zero_points import as_operands, centred_product, weights_of

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def product_shape(c: Context, a: Shape, b: Shape) -> Shape:
    check(len(a) > 0 and len(b) > 0, "a matrix product takes no scalars")
    c.require_equal(a[-1], b[-2 if len(b) > 1 else 0], f"the inner sizes of [{c.show(*a)}] and [{c.show(*b)}]")
    return (*c.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def infer_matmul(c: Context, a: Fact, b: Fact) -> Inferred:
    return result(common_type(a, b), product_shape(c, a.shape, b.shape))


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    if x.expr.op in ("mul", "div") and x.expr.args[1].op == "const":
        inner, factor = x.expr.args[0], x.expr.args[1].payload
        if 2**-10 <= abs(factor) <= 2**10:
            return attrs.evolve(x, expr=inner, quantized=None), factor if x.expr.op == "mul" else 1 / factor
    return x, 1.0


def lower_matmul(b: Builder, x: Tensor, y: Tensor) -> Tensor:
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


def infer_gemm(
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


def lower_gemm(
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
    result = lower_matmul(b, x, y) * alpha
    return result if bias is None or beta == 0 else result + weights_of(bias) * beta


def _labels(text: str, rank: int) -> tuple[str, ...]:
    if (match := _TERM.fullmatch(text)) is None:
        raise Undecided
    before, ellipsis, after = match.groups()
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise Undecided
    return *before, *map(str, range(hidden, 0, -1)), *after


def _label_sizes(c: Context, terms: list[tuple[str, ...]], operands: tuple[Fact, ...]) -> dict[str, Dim]:
    """Between operands a size of 1 broadcasts; along a diagonal it does not."""
    sizes: dict[str, Dim] = {}
    for term, x in zip(terms, operands, strict=True):
        own: dict[str, Dim] = {}
        for label, size in zip(term, x.shape, strict=True):
            own[label] = c.require_equal(own.get(label, size), size, f"the sizes of the axes {label!r}")
        for label, size in own.items():
            (sizes[label],) = c.broadcast([sizes.get(label, 1)], [size])
    return sizes


def infer_einsum(c: Context, *operands: Fact, equation: str) -> Inferred:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(operands):
        raise Undecided
    terms = [_labels(text, x.rank) for text, x in zip(texts, operands, strict=True)]
    sizes = _label_sizes(c, terms, operands)
    if not arrow:
        right = "..." + "".join(sorted(x for x, count in Counter(left).items() if count == 1 and x.isalpha()))
    hidden = sum(label.isdigit() for label in sizes) if "..." in right else 0
    output = _labels(right, hidden + sum(map(str.isalpha, right)))
    if len(set(output)) < len(output) or not sizes.keys() >= set(output):
        raise Undecided
    return result(common_type(*operands), [sizes[label] for label in output], terms=tuple(terms), output=output)


class _Term(NamedTuple):
    x: Tensor
    labels: Sequence[str]

    def sizes(self, labels: Sequence[str]) -> list[dims.Dim]:
        return [self.x.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels]

    def arranged(self, labels: Sequence[str]) -> Tensor:
        """With those labels in that order, which include all of its own."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return self.x.transpose(order).reshape(self.sizes(labels))

    def only(self, labels: Collection[str]) -> "_Term":
        """Summed over all other labels."""
        kept = [label for label in self.labels if label in labels]
        others = [axis for axis, label in enumerate(self.labels) if label not in labels]
        return _Term(self.x.reduce("sum", others).reshape(self.sizes(kept)), kept)


def _distinct(b: Builder, x: Tensor, labels: Sequence[str]) -> _Term:
    """The diagonal along repeated labels, without the axes of size 1, which broadcast."""
    firsts = [labels.index(label) for label in labels]
    shape = [size if first == axis else 1 for axis, (first, size) in enumerate(zip(firsts, x.shape, strict=True))]
    if repeated := {axis: b.positions(shape, first) for axis, first in enumerate(firsts) if first != axis}:
        x = b.take(x, repeated, shape)
    kept = [axis for axis, size in enumerate(shape) if size != 1]
    return _Term(x.reshape([shape[axis] for axis in kept]), [labels[axis] for axis in kept])


def _contracted(left: _Term, right: _Term, needed: Collection[str]) -> _Term:
    shared = [label for label in left.labels if label in right.labels]
    batch, inner = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (left, right))
    labels = [*batch, *rows, *columns]
    if not inner:
        return _Term(left.arranged(labels) * right.arranged(labels), labels)

    def matrices(term: _Term, down: Sequence[str], across: Sequence[str]) -> Tensor:
        shape = (*term.sizes(batch), dims.product(term.sizes(down)), dims.product(term.sizes(across)))
        return term.arranged([*batch, *down, *across]).reshape(shape)

    multiply = summed_product if left.x.dtype.kind in "iu" else product
    result = multiply(matrices(left, rows, inner), matrices(right, inner, columns))
    return _Term(result.reshape([*left.sizes([*batch, *rows]), *right.sizes(columns)]), labels)


def lower_einsum(b: Builder, *operands: Tensor, terms: Sequence[Sequence[str]], output: Sequence[str]) -> Tensor:
    left, *others = (_distinct(b, x, labels) for x, labels in zip(operands, terms, strict=True))
    while others:
        right = others.pop(0)
        needed = {*output, *(label for term in others for label in term.labels)}
        left = _contracted(left.only({*needed, *right.labels}), right.only({*needed, *left.labels}), needed)
    return left.only(output).arranged(output)


OPERATORS = [
    Operator("MatMul", shape=infer_matmul, lower=lower_matmul, declines=unless_number, fuses_as="kernel"),
    Operator(
        "Gemm", upgrades={7: drop_hints}, shape=infer_gemm, lower=lower_gemm, declines=unless_float, fuses_as="kernel"
    ),
    Operator("Einsum", shape=infer_einsum, lower=lower_einsum, declines=unless_number, fuses_as="kernel"),
]
