"""Einsum, as diagonals, sums and matrix products, from left to right."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from clika_core._ir import dims
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.products import product, summed_product
from clika_core._ir.loops.tensor import Tensor
from clika_core.ops._lowerings.registry import lowering, unless_number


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


@lowering("Einsum", family="kernel", declines=unless_number)
def einsum(b: Builder, *operands: Tensor, terms: Sequence[Sequence[str]], output: Sequence[str]) -> Tensor:
    left, *others = (_distinct(b, x, labels) for x, labels in zip(operands, terms, strict=True))
    while others:
        right = others.pop(0)
        needed = {*output, *(label for term in others for label in term.labels)}
        left = _contracted(left.only({*needed, *right.labels}), right.only({*needed, *left.labels}), needed)
    return left.only(output).arranged(output)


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
