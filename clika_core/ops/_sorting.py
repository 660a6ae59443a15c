"""TopK. Its lowerings are the backends' own."""

import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, axis_of
from clika_core.ops._upgrading import Rewrite, ints


def upgrade_top_k(rewrite: Rewrite) -> None:
    rewrite.set_input(1, ints(rewrite.take("k")))


def infer_top_k(c: Context, x: Fact, k: Fact, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Inferred:
    axis, count = axis_of(axis, x.rank), c.size(c.scalar(k), "K")
    c.require_at_most(count, x.shape[axis], f"K must be between 0 and {c.show(x.shape[axis])}, found {c.show(count)}")
    if not c.sound and not c.try_at_most(x.shape[axis], 2**31):  # Generated code keeps a position in 32 bits.
        raise Undecided
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return Inferred([(x.dtype, shape), (np.dtype(np.int64), shape)], {"axis": axis, "largest": bool(largest)})


OPERATORS = [Operator("TopK", upgrades={10: upgrade_top_k}, shape=infer_top_k)]
