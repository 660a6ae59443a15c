"""Mixtures of experts."""

from typing import Any

from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import product
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, only_floats, result
from clika_core.ops._microsoft import DOMAIN


def infer_mixture(c: Context, x: Fact, logits: Fact, *others: Fact | None, **attributes: Any) -> Inferred:
    """The kernel checks the rest."""
    only_floats(x)
    if x.rank < 2 or logits.rank != 2:
        raise Undecided
    c.require_equal(logits.shape[0], product(x.shape[:-1]), "the rows of router_probs and the tokens")
    return result(x.dtype, x.shape, **attributes)


OPERATORS = [Operator("MoE", DOMAIN, shape=infer_mixture)]
