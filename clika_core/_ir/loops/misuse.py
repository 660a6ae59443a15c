"""Checks for the lowerings of custom operators. Generated code checks nothing, so a slip would read out of bounds."""

from collections.abc import Sequence

import numpy as np

from clika_core._ir import dims
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.loops.expressions import REDUCTIONS

_HINT = "the shape rule must require that sizes agree, with c.broadcast, c.require_shape or c.require_equal"
_ON_FLOATS = """floor ceil round sqrt exp log log1p pow erf sin cos tan sinh cosh tanh asin acos atan asinh acosh
    atanh"""
#: By elementwise operation, the kinds of dtype that it takes.
_KINDS = {
    **dict.fromkeys(_ON_FLOATS.split(), "f"),
    **dict.fromkeys(("add", "sub", "mul", "div", "rem", "neg", "abs", "min", "max", "lt", "le"), "fiu"),
    **dict.fromkeys(("and", "or", "xor", "not"), "iub"),
    **dict.fromkeys(("shl", "shr"), "iu"),
    **dict.fromkeys(("eq", "select"), "fiubV"),
}


def check_operands(op: str, operands: Sequence[object], dtype: np.dtype) -> None:
    """A tensor among the operands comes as its type. `dtype` is the type that numbers are about to take."""
    if op == "select":
        condition, *operands = operands
        if not (isinstance(condition, np.dtype) and condition.kind == "b"):
            raise TypeError("the condition of `where` must be a bool tensor; compare with `equal`, not with ==")
        if not any(isinstance(operand, np.dtype) for operand in operands):
            raise TypeError("one choice of `where` must be a tensor, such as b.number(1, x.dtype)")
    if op not in _KINDS:
        raise ValueError(f"{op!r} is no elementwise operation of the loop IR")
    if dtype.kind not in _KINDS[op]:
        raise TypeError(f"`{op}` does not take tensors of {dtype}; use `cast`")
    for operand in operands:
        if isinstance(operand, np.dtype):
            if operand != dtype:
                raise TypeError(f"`{op}` takes tensors of one type, found {operand} and {dtype}; use `cast`")
        elif isinstance(operand, np.ndarray | tuple | list) and np.ndim(operand) > 0:
            raise TypeError(f"`{op}` takes tensors and numbers; make a tensor of an array with b.constant")
        elif isinstance(operand, bool) and dtype.kind != "b":
            raise TypeError(f"`{op}` got {operand} beside a tensor of {dtype}; compare with `equal`, not with ==")
        elif isinstance(operand, float | np.floating) and dtype.kind in "iub" and not float(operand).is_integer():
            raise TypeError(f"`{op}` would cut {operand} down to a whole number beside a tensor of {dtype}; use `cast`")


def check_reduction(op: str) -> None:
    if f"reduce_{op}" not in REDUCTIONS:
        raise ValueError(f"`reduce` takes 'sum', 'prod', 'max' or 'min', found {op!r}")


def check_broadcast(shapes: Sequence[Shape], target: Sequence[Dim]) -> None:
    for shape in shapes:
        pairs = zip(reversed(shape), reversed(target), strict=False)
        if len(shape) > len(target) or any(size not in (1, full) for size, full in pairs):
            raise ValueError(f"the shape {list(shape)} does not broadcast to {list(target)}; {_HINT}")


def check_reshape(shape: Shape, target: Sequence[Dim]) -> None:
    """Symbolic counts may be equal without looking so. Only a certain difference is refused."""
    count, new_count = dims.product(shape), dims.product(target)
    is_negative = any(dims.at_most(size, -1) for size in target)
    if is_negative or dims.at_most(count + 1, new_count) or dims.at_most(new_count + 1, count):
        raise ValueError(f"cannot reshape {list(shape)} to {list(target)}")


def check_cut(size: Dim, start: Dim, count: Dim, step: int) -> None:
    ends = () if count == 0 else (start, start + (count - 1) * step)
    if dims.at_most(count, -1) or any(dims.at_most(end, -1) or dims.at_most(size, end) for end in ends):
        raise ValueError(f"{count} elements from {start} on, with step {step}, do not lie in an axis of {size}")


def check_product(left: Shape, right: Shape, batch: Shape, left_type: np.dtype, right_type: np.dtype) -> None:
    if len(right) < 2 or left[-1] != right[-2]:
        raise ValueError(f"cannot multiply the matrices {list(left)} and {list(right)}; {_HINT}")
    check_broadcast([left[:-2], right[:-2]], batch)
    are_floats = left_type == right_type and left_type.kind == "f"
    if not are_floats and (left_type, right_type) != (np.uint8, np.int8):
        raise TypeError(f"`product` takes floats of one type, or uint8 and int8, found {left_type} and {right_type}")
