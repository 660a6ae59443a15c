"""Mixtures of experts."""

from typing import Any

from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, only_floats, result
from clika_core.ops._microsoft import DOMAIN


def infer_mixture(c: Context, x: Fact, *others: Fact | None, **attributes: Any) -> Inferred:
    """The kernel checks the rest."""
    only_floats(x)
    return result(x.dtype, x.shape)


OPERATORS = [Operator("MoE", DOMAIN, shape=infer_mixture)]
