"""TopK, whose results are as long as one of its inputs says."""

import numpy as np

from clika_core.ops._context import Context, Fact, Inferred, axis_of, rule


@rule("TopK")
def top_k(c: Context, x: Fact, k: Fact, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Inferred:
    axis, count = axis_of(axis, x.rank), c.size(c.scalar(k), "K")
    c.require_at_most(count, x.shape[axis], f"K must be between 0 and {c.show(x.shape[axis])}, found {c.show(count)}")
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return Inferred([(x.dtype, shape), (np.dtype(np.int64), shape)], {"axis": axis, "largest": bool(largest)})
