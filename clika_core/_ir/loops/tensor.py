"""Lazy tensors: a shape and an expression. Nothing is computed until one is stored."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from clika_core._ir import dims
from clika_core._ir.dims import Dim, Shape, Sym
from clika_core._ir.loops import misuse
from clika_core._ir.loops.expressions import BOOL, Expr, NotAView, const, expr, restride
from clika_core._ir.loops.views import Strides
from clika_core._ir.nodes import Node
from clika_core._types import Array

Operand: TypeAlias = "Tensor | Sym | float"
_COMPARISONS = ("lt", "le", "eq")


@attrs.frozen
class Quantized:
    """The integers behind a dequantized tensor. `scale` and `zero` broadcast against them."""

    integers: Tensor
    scale: Tensor
    zero: Tensor

    def real(self) -> Tensor:
        centred = self.integers.cast(np.int32) - self.zero.cast(np.int32)
        return attrs.evolve(centred.cast(self.scale.dtype) * self.scale, quantized=self)


def _operator(op: str, *, swapped: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    return lambda self, other: apply(op, other, self) if swapped else apply(op, self, other)


@attrs.frozen(eq=False)
class Tensor:
    """A lazy tensor: a `shape`, a `dtype` and an expression. Nothing is computed until the tensor is stored.

    `+ - * /`, `< <= > >=`, `& | ^ ~` and `abs` work elementwise and broadcast as numpy's do. Two tensors must have one
    type, and a number or a size takes the type of the tensor. Integer `/` truncates. `==` does not compare elements:
    use `equal`. Views such as `reshape` and `cut` trust that their sizes fit.
    """

    #: The `Builder` that stores it. That class is built on this one, so it cannot be named here.
    builder: Any = attrs.field(repr=False)
    shape: Shape
    expr: Expr
    #: The axes that reductions inside `expr` run over, with their extents. Its strides span those in full.
    reduced: tuple[tuple[int, Dim], ...] = ()
    #: The nodes whose work is waiting in `expr`.
    nodes: tuple[Node, ...] = ()
    quantized: Quantized | None = None

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")

    def __bool__(self) -> bool:
        """True, so that `if bias:` tests an optional input."""
        if self.builder.checks_misuse and self.dtype == bool:
            raise TypeError("a tensor's elements are not known while it is lowered; choose with `where`, not with `if`")
        return True

    def __neg__(self) -> Tensor:
        return apply("neg", self)

    def __invert__(self) -> Tensor:
        return apply("not", self)

    def __abs__(self) -> Tensor:
        return apply("abs", self)

    @property
    def dtype(self) -> np.dtype:
        """The type of its elements."""
        return self.expr.dtype

    @property
    def rank(self) -> int:
        """How many axes it has."""
        return len(self.shape)

    @property
    def domain(self) -> Shape:
        """The shape that the expression's strides span."""
        extents = dict(self.reduced)
        return tuple(extents.get(axis, dim) for axis, dim in enumerate(self.shape)) if extents else self.shape

    def constant(self) -> Array | None:
        """The elements if they are a weight or a number; a half-precision weight comes as it is stored."""
        node = self.expr
        if node.op == "const" and not any(isinstance(dim, Sym) for dim in self.shape):
            return np.broadcast_to(np.array(node.payload, node.dtype), [*map(dims.static, self.shape)])
        view = self.unwidened().expr.view
        return None if view is None else view.array()

    def unwidened(self) -> Tensor:
        """The half-precision tensor that this one is a cast of, or else this one."""
        node = self.expr
        is_widened = node.op == "cast" and node.dtype == np.float32 and is_half(node.args[0].dtype)
        return attrs.evolve(self, expr=node.args[0]) if is_widened else self

    def cast(self, dtype: Any) -> Tensor:
        """The elements converted as numpy converts them. A float outside an integer's range gives any value."""
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if self.expr.op == "const" and (dtype.kind not in "iu" or self.dtype.kind in "iub"):
            return self._with(self.shape, const(np.array(self.expr.payload, self.dtype), dtype))
        return attrs.evolve(self, expr=expr("cast", dtype, self.expr), quantized=None)

    def reduce(self, op: str, axes: Iterable[int]) -> Tensor:
        """Reduce by "sum", "prod", "max" or "min". The axes stay, with size 1; a negative one counts from the end."""
        if self.builder.checks_misuse:
            misuse.check_reduction(op)
        axes = {range(self.rank)[axis] for axis in axes}
        reduced = tuple((axis, self.shape[axis]) for axis in sorted(axes) if self.shape[axis] != 1)
        if not reduced:
            return self
        x = self if self.reduced in ((), reduced) else self.builder.store(self)
        shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(self.shape))
        return Tensor(self.builder, shape, expr(f"reduce_{op}", x.dtype, x.expr), reduced, x.nodes)

    def broadcast(self, shape: Sequence[Dim]) -> Tensor:
        """Stretched to `shape`, along new leading axes and along axes of size 1."""
        if self.builder.checks_misuse:
            misuse.check_broadcast([self.shape], shape)
        return self if tuple(shape) == self.shape else self._view(shape, lambda strides: strides.broadcast(shape))

    def transpose(self, order: Sequence[int]) -> Tensor:
        """With the old axis `order[i]` as axis `i`."""
        if list(order) == list(range(self.rank)):
            return self
        turned = self._view([self.shape[axis] for axis in order], lambda strides: strides.transpose(order))
        if self.quantized is None:
            return turned
        parts = attrs.astuple(self.quantized, recurse=False)
        return attrs.evolve(turned, quantized=Quantized(*(p.transpose(order) if p.rank else p for p in parts)))

    def move_axis(self, source: int, destination: int) -> Tensor:
        """With one axis moved, and the others in their order."""
        order = list(range(self.rank))
        order.insert(destination % self.rank, order.pop(source))
        return self.transpose(order)

    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        """The same elements, in row-major order, under a shape of the same count. No size may be -1."""
        if self.builder.checks_misuse:
            misuse.check_reshape(self.shape, shape)
        return self if tuple(shape) == self.shape else self._view(shape, lambda strides: strides.reshape(shape))

    def along(self, axis: int, rank: int) -> Tensor:
        """A vector or a single number as a tensor of `rank`, lying along `axis`."""
        return self.reshape([dims.product(self.shape) if i == axis % rank else 1 for i in range(rank)])

    def cut(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Tensor:
        """The `count` elements at `start`, `start + step` and so on along one axis. All must lie inside it."""
        axis %= self.rank
        if self.builder.checks_misuse:
            misuse.check_cut(self.shape[axis], start, count, step)
        if (start, count, step) == (0, self.shape[axis], 1):
            return self
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return self._view(shape, lambda strides: strides.cut(axis, start, count, step))

    def repeat(self, counts: Sequence[Dim], *, each: bool) -> Tensor:
        """Along every axis, repeat each element, or else the whole."""
        pairs = list(zip(self.shape, counts, strict=True))
        spread = self.reshape([n for dim in self.shape for n in ((dim, 1) if each else (1, dim))])
        full = spread.broadcast([n for pair in pairs for n in (pair if each else pair[::-1])])
        return full.reshape([dim * count for dim, count in pairs])

    def _view(self, shape: Sequence[Dim], change: Callable[[Strides], Strides | None]) -> Tensor:
        x = self.builder.store(self) if self.reduced else self
        try:
            return x._with(shape, restride(x.expr, change))
        except NotAView:
            x = self.builder.copy(x, range(self.rank))
            return x._with(shape, restride(x.expr, change))

    def _with(self, shape: Sequence[Dim], value: Expr) -> Tensor:
        return Tensor(self.builder, tuple(shape), value, (), self.nodes)


def is_half(dtype: np.dtype) -> bool:
    return dtype.name in ("float16", "bfloat16") if dtype.itemsize == 2 else False


def apply(op: str, *operands: Operand) -> Tensor:
    """An elementwise operation of the loop IR by its name, such as "sin", "pow" or "floor". docs/loop-ir.md lists them.

    The operands broadcast. At least one is a tensor, and tensors have one type, which numbers and sizes take too.
    """
    typed = operands[1:] if op == "select" else operands
    model = next(x for x in (*reversed(typed), operands[0]) if isinstance(x, Tensor))
    if model.builder.checks_misuse:
        misuse.check_operands(op, [x.dtype if isinstance(x, Tensor) else x for x in operands], model.dtype)
    tensors = [x if isinstance(x, Tensor) else model.builder.number(x, model.dtype) for x in operands]
    dtype = BOOL if op in _COMPARISONS else model.dtype
    if any(x.reduced for x in tensors):  # Simplifying might drop a reduction that the result still counts on.
        return combine(tensors, functools.partial(expr, op, dtype))
    return combine(tensors, lambda *args: _simplified(op, dtype, args))


def combine(tensors: Sequence[Tensor], build: Callable[..., Expr]) -> Tensor:
    """Broadcast the tensors against each other, and join their expressions."""
    shape = functools.reduce(broadcast_shapes, (x.shape for x in tensors))
    builder = tensors[0].builder
    if builder.checks_misuse:
        misuse.check_broadcast([x.shape for x in tensors], shape)
    reduced = next((x.reduced for x in tensors if x.reduced and _keeps_reduction(x, shape)), ())
    fitting = (not x.reduced or (x.reduced == reduced and _keeps_reduction(x, shape)) for x in tensors)
    tensors = [x if fits else builder.store(x) for x, fits in zip(tensors, fitting, strict=True)]
    nodes = tuple(dict.fromkeys(node for x in tensors for node in x.nodes))
    domain = Tensor(builder, shape, tensors[0].expr, reduced).domain
    args = (x.expr if x.domain == domain else restride(x.expr, lambda s: s.broadcast(domain)) for x in tensors)
    return Tensor(builder, shape, build(*args), reduced, nodes)


def broadcast_shapes(a: Shape, b: Shape) -> Shape:
    """Shape inference has made sure that they agree."""
    if a == b:
        return a
    rank = max(len(a), len(b))
    pairs = zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True)
    return tuple(second if first == 1 else first for first, second in pairs)


def _keeps_reduction(x: Tensor, shape: Shape) -> bool:
    """Whether its reductions can happen inside a loop over `shape`, once for each row."""
    return shape in (x.shape, x.domain)


def _simplified(op: str, dtype: np.dtype, args: tuple[Expr, ...]) -> Expr:
    first, last = args[0], args[-1]
    if op == "select" and first.op == "const":
        return args[1] if first.payload else last
    if last.op == "const":
        if op in ("mul", "div") and last.payload == 1:
            return first
        if op in ("add", "sub") and last.payload == 0 and (dtype.kind in "iu" or op == "sub"):
            return first
    if op == "mul" and dtype.kind in "iu" and any(arg.op == "const" and arg.payload == 0 for arg in args):
        return const(0, dtype)
    return expr(op, dtype, *args)


def where(condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    """`chosen` where the bool `condition` holds, else `otherwise`. One of the two must be a tensor, for its type."""
    return apply("select", condition, chosen, otherwise)


def equal(x: Operand, y: Operand) -> Tensor:
    """Elementwise equality as a bool tensor, which `==` does not give. NaN equals nothing."""
    return apply("eq", x, y)


def minimum(x: Operand, y: Operand) -> Tensor:
    """The smaller of each pair of elements; NaN if either is."""
    return apply("min", x, y)


def maximum(x: Operand, y: Operand) -> Tensor:
    """The larger of each pair of elements; NaN if either is."""
    return apply("max", x, y)


def exp(x: Tensor) -> Tensor:
    """e to the power of each element of a float tensor."""
    return apply("exp", x)


def log(x: Tensor) -> Tensor:
    """The natural logarithm of each element of a float tensor: -inf at zero, and NaN below."""
    return apply("log", x)


def sqrt(x: Tensor) -> Tensor:
    """The square root of each element of a float tensor; NaN below zero."""
    return apply("sqrt", x)


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent of each element of a float tensor."""
    return apply("tanh", x)


def erf(x: Tensor) -> Tensor:
    """The error function of each element of a float tensor."""
    return apply("erf", x)


def is_nan(x: Tensor) -> Tensor:
    """A bool tensor that is true where `x` is NaN."""
    return ~equal(x, x)


def clamp(x: Tensor, low: Operand, high: Operand) -> Tensor:
    """`x` limited to the range from `low` to `high`. NaN stays NaN."""
    return minimum(maximum(x, low), high)
