"""Tree ensembles: the step from a forest's raw scores to a node's outputs."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.ml import ml_kernel
from clika_cpu.kernels.ml.forest import Attributes, Forest, parse_forest, reals
from clika_cpu.kernels.ml.scores import Transform, both_classes, class_labels, feature_rows, score_transform
from clika_cpu.kernels.refusals import only_attributes

_SHARED = """nodes_falsenodeids nodes_featureids nodes_hitrates nodes_missing_value_tracks_true nodes_modes
    nodes_truenodeids"""
_BY_IDS = "base_values base_values_as_tensor nodes_hitrates_as_tensor nodes_nodeids nodes_treeids nodes_values"
#: By operator, the names of its attributes.
TREE_OPERATORS = {
    "TreeEnsemble": f"""{_SHARED} aggregate_function leaf_targetids leaf_weights membership_values n_targets
        nodes_falseleafs nodes_splits nodes_trueleafs post_transform tree_roots""",
    "TreeEnsembleClassifier": f"""{_SHARED} {_BY_IDS} class_ids class_nodeids class_treeids class_weights
        class_weights_as_tensor classlabels_int64s classlabels_strings nodes_values_as_tensor post_transform""",
    "TreeEnsembleRegressor": f"""{_SHARED} {_BY_IDS} aggregate_function n_targets nodes_values_as_tensor post_transform
        target_ids target_nodeids target_treeids target_weights target_weights_as_tensor""",
}


@attrs.frozen(eq=False)
class Finisher:
    """What a tree operator does after `forest.scores`: base values, the post-transform and labels."""

    base: Array
    transform: Transform
    #: Whether the results have the input's type, and not float32.
    keeps_type: bool = False
    labels: Array | None = None
    #: Exporters give a binary model one score, under either class id: a probability for a forest, else a margin.
    only_column: int | None = None
    is_probability: bool = False

    def __call__(self, scores: Array, dtype: np.dtype) -> tuple[Array, ...]:
        if self.labels is None:
            return (self.transform(scores + self.base).astype(dtype if self.keeps_type else np.float32),)
        # Rounding first lets votes that tie in the model's own precision go to the first class.
        scores = (scores + self.base).astype(np.float32)
        if self.only_column is not None:
            scores = both_classes(scores[:, self.only_column], is_probability=self.is_probability)
        return self.labels[scores.argmax(axis=1)], self.transform(scores)


def finisher(op_type: str, attributes: Attributes, forest: Forest) -> Finisher:
    transform = score_transform(attributes.get("post_transform", "NONE"))
    target_count = forest.leaf_weights.shape[1]
    base = reals(attributes, "base_values")
    if len(base) not in (0, 1, target_count):
        raise invalid(f"base_values must have {target_count} entries, found {len(base)}")
    base = np.broadcast_to(base if base.size else np.float32(0), target_count)
    if op_type != "TreeEnsembleClassifier":
        return Finisher(base, transform, keeps_type=op_type == "TreeEnsemble")
    labels = class_labels(attributes.get("classlabels_strings", ()), attributes.get("classlabels_int64s", ()))
    voted = set(attributes.get("class_ids", ())) if len(labels) == 2 else set()
    is_probability = attributes.get("post_transform", "NONE") in ("NONE", "PROBIT") and (forest.leaf_weights >= 0).all()
    return Finisher(base, transform, False, labels, voted.pop() if len(voted) == 1 else None, bool(is_probability))


def tree_ensemble(op_type: str, /, **attributes: Any) -> Callable[[Array], tuple[Array, ...]]:
    forest = parse_forest(op_type, attributes)
    finish = finisher(op_type, attributes, forest)
    return lambda x: finish(forest.scores(feature_rows(x)), x.dtype)


for _op_type, _attributes in TREE_OPERATORS.items():
    _declines = only_attributes(*_attributes.split())
    ml_kernel(_op_type, factory=True, declines=_declines)(functools.partial(tree_ensemble, _op_type))
