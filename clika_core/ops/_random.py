"""Random draws, and Dropout."""

from typing import Any

import numpy as np

from clika_core._element_types import element_type
from clika_core._ir.assumptions import Undecided
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor
from clika_core._plugins.operators import Operator
from clika_core.ops._catalog import several
from clika_core.ops._context import Context, Fact, Inferred, result
from clika_core.ops._upgrading import Rewrite, drop_hints


def infer_random_like(c: Context, x: Fact, *, dtype: int | None = None, **distribution: Any) -> Inferred:
    return result(x.dtype if dtype is None else element_type(dtype), x.shape)


def upgrade_dropout(rewrite: Rewrite) -> None:
    rewrite.move_to_input("ratio", 1, np.float32)
    if rewrite.opset < 10:
        rewrite.finish_output(1, "CastLike", rewrite.input(0))


def infer_dropout(
    c: Context, x: Fact, ratio: Fact | None = None, training: Fact | None = None, *, seed: int = 0
) -> Inferred:
    if training is not None and c.fix(c.scalar(training)):
        raise Undecided
    return Inferred([(x.dtype, x.shape), (element_type(9), x.shape)])


def lower_dropout(b: Builder, x: Tensor, *_: Tensor | None) -> tuple[Tensor, Tensor]:
    return x, b.number(True, bool)


OPERATORS = [
    *several("RandomNormalLike RandomUniformLike Bernoulli", shape=infer_random_like),
    Operator(
        "Dropout",
        upgrades={7: drop_hints, 12: upgrade_dropout},
        shape=infer_dropout,
        lower=lower_dropout,
        fuses_as="view",
    ),
]
