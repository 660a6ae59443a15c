"""What an operator is written with: its record, and the parts of shape rules, lowerings and upgrades.

See docs/adding-an-operator.md. The private modules here hold the built-in operators, one family each. They are
imported when a graph is first compiled.
"""

from clika_core._element_types import element_type
from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.products import product
from clika_core._ir.loops.tensor import (
    Tensor,
    apply,
    clamp,
    equal,
    erf,
    exp,
    is_nan,
    log,
    maximum,
    minimum,
    sqrt,
    tanh,
    where,
)
from clika_core._plugins.operators import Operator
from clika_core.ops._catalog import register_operator, unregister_operator
from clika_core.ops._context import Context, Fact, Inferred, axes_of, axis_of, check, common_type, result
from clika_core.ops._upgrading import Rewrite

__all__ = [
    "Builder",
    "Context",
    "Dim",
    "Fact",
    "Inferred",
    "Operator",
    "Rewrite",
    "Shape",
    "Tensor",
    "Undecided",
    "apply",
    "axes_of",
    "axis_of",
    "check",
    "clamp",
    "common_type",
    "dims",
    "element_type",
    "equal",
    "erf",
    "exp",
    "is_nan",
    "log",
    "maximum",
    "minimum",
    "product",
    "register_operator",
    "result",
    "sqrt",
    "tanh",
    "unregister_operator",
    "where",
]
