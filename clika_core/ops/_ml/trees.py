"""Tree ensembles. Their lowerings are the backends' own."""

from typing import Any

import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, result
from clika_core.ops._ml import DOMAIN

_COMMON = ("nodes_", "base_values", "post_transform")


def _rows(x: Fact, attributes: dict[str, Any], *prefixes: str) -> Dim:
    if x.rank != 2 or not all(name.startswith((*_COMMON, *prefixes)) for name in attributes):
        raise Undecided
    return x.shape[0]


def infer_ensemble(c: Context, x: Fact, *, n_targets: int = 1, **trees: Any) -> Inferred:
    rows = _rows(x, trees, "leaf_", "tree_roots", "aggregate_function", "membership_values")
    return result(x.dtype, (rows, c.size(n_targets, "n_targets")))


def infer_classifier(
    c: Context,
    x: Fact,
    *,
    classlabels_strings: tuple[str, ...] = (),
    classlabels_int64s: tuple[int, ...] = (),
    **trees: Any,
) -> Inferred:
    rows, classes = _rows(x, trees, "class_"), len(classlabels_strings or classlabels_int64s)
    labels = np.dtype(object if classlabels_strings else np.int64)
    return Inferred([(labels, (rows,)), (np.dtype(np.float32), (rows, classes))])


def infer_regressor(c: Context, x: Fact, *, n_targets: int = 1, **trees: Any) -> Inferred:
    return result(np.float32, (_rows(x, trees, "target_", "aggregate_function"), c.size(n_targets, "n_targets")))


OPERATORS = [
    Operator("TreeEnsemble", domain=DOMAIN, shape=infer_ensemble),
    Operator("TreeEnsembleClassifier", domain=DOMAIN, shape=infer_classifier),
    Operator("TreeEnsembleRegressor", domain=DOMAIN, shape=infer_regressor),
]
