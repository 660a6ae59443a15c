"""The corners of ai.onnx.ml that scikit-learn's exports do not reach."""

import statistics

import numpy as np
import pytest
from onnx import numpy_helper
from support.models import parse
from support.oracle import Case, assert_close, assert_matches_onnxruntime
from support.single_node import noise, texts

import clika_core as clika

ROWS = np.array([[0, 1], [0.5, 2], [1, 3], [np.nan, 1], [0, np.nan], [2, 2.5]], np.float32)

# Two trees whose nodes are neither numbered from zero nor listed with the trees in order.
NODES = {
    "nodes_treeids": [4, 4, 4, 4, 4, 1, 1, 1],
    "nodes_nodeids": [0, 7, 2, 3, 6, 0, 1, 2],
    "nodes_featureids": [0, 1, 0, 0, 0, 1, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "BRANCH_GT", "LEAF", "LEAF", "LEAF", "BRANCH_LT", "LEAF", "LEAF"],
    "nodes_values": [0.5, 1.5, 0.0, 0.0, 0.0, 2.5, 0.0, 0.0],
    "nodes_truenodeids": [7, 3, 0, 0, 0, 1, 0, 0],
    "nodes_falsenodeids": [2, 6, 0, 0, 0, 2, 0, 0],
    "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 1, 0, 0],
}
WEIGHTS = [0.5, -2.0, 0.25, 1.0, -0.75]


def votes(prefix, ids, weights=WEIGHTS):
    columns = {"treeids": [4, 4, 4, 1, 1], "nodeids": [2, 3, 6, 1, 2], "ids": ids, "weights": weights}
    return {f"{prefix}_{name}": column for name, column in columns.items()}


def regressor(x=ROWS, **changes):
    attributes = NODES | votes("target", [0, 1, 0, 0, 1]) | {"n_targets": 2} | changes
    return Case("ai.onnx.ml.TreeEnsembleRegressor", x, **attributes)


def classifier(ids, weights=WEIGHTS, **attributes):
    return Case(
        "ai.onnx.ml.TreeEnsembleClassifier", ROWS, outputs=2, **NODES, **votes("class", ids, weights), **attributes
    )


def ensemble(**changes):
    attributes = {
        "tree_roots": [0, 2],
        "nodes_featureids": [0, 1, 1],
        "nodes_modes": np.array([6, 2, 6], np.uint8),
        "nodes_splits": np.array([0, 2, 0], np.float64),
        "membership_values": np.array([0, 2, np.nan, 3, 1, np.nan]),
        "nodes_truenodeids": [1, 1, 3],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [0, 2, 4],
        "nodes_falseleafs": [1, 1, 1],
        "leaf_targetids": [0, 1, 0, 0, 1],
        "leaf_weights": np.array(WEIGHTS),
        "n_targets": 2,
    }
    tensors = {n: numpy_helper.from_array(x) for n, x in (attributes | changes).items() if isinstance(x, np.ndarray)}
    return Case("ai.onnx.ml.TreeEnsemble", ROWS.astype(np.float64), opset=5, **attributes | changes | tensors)


def with_root_mode(mode):
    return [mode, *NODES["nodes_modes"][1:]]


@pytest.mark.parametrize(
    "case",
    [
        *(regressor(nodes_modes=with_root_mode(f"BRANCH_{mode}")) for mode in ("LT", "GTE", "GT", "EQ", "NEQ")),
        *(regressor(aggregate_function=name) for name in ("AVERAGE", "MIN", "MAX")),
        regressor(aggregate_function="AVERAGE", base_values=[1.0, 2.0], target_ids=[0, 0, 0, 1, 1]),
        *(regressor(post_transform=name) for name in ("SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")),
        *(ensemble(aggregate_function=code) for code in range(4)),
        classifier([0] * 5, classlabels_int64s=[0, 1], post_transform="LOGISTIC"),
        classifier([0] * 5, classlabels_int64s=[0, 1], post_transform="LOGISTIC", base_values=[-0.9]),
        classifier([0] * 5, [0.1, 0.2, 0.3, 0.25, 0.4], classlabels_strings=["no", "yes"]),
        classifier(
            [0, 1, 2, 0, 1], classlabels_int64s=[5, 6, 7], base_values=[0.0, 0.1, 0.2], post_transform="SOFTMAX"
        ),
        Case("ai.onnx.ml.ArrayFeatureExtractor", noise(5), [4, 0]),
        Case("ai.onnx.ml.ArrayFeatureExtractor", noise(2, 3, 4), [[3], [1]]),
        Case("ai.onnx.ml.CategoryMapper", texts(["b", "?"]), cats_strings=["a", "b"], cats_int64s=[5, 6]),
        Case("ai.onnx.ml.CategoryMapper", [[6, 7]], cats_strings=["a", "b"], cats_int64s=[5, 6], default_string="?"),
        Case("ai.onnx.ml.LabelEncoder", texts(["b", "?"]), opset=1, classes_strings=["a", "b"], default_int64=9),
        Case("ai.onnx.ml.LabelEncoder", [1, 2, -1], opset=1, classes_strings=["a", "b"], default_string="?"),
        Case("ai.onnx.ml.LabelEncoder", ROWS, opset=4, keys_floats=[np.nan, 1.0], values_strings=["nan", "one"]),
        Case(
            "ai.onnx.ml.LabelEncoder", [2**60 + 1, 2**60], keys_int64s=[2**60], values_floats=[0.5], default_float=2.0
        ),
        Case("ai.onnx.ml.OneHotEncoder", ROWS[:3], cats_int64s=[2, 0]),
        Case("ai.onnx.ml.FeatureVectorizer", noise(2, 3), noise(2, 1), inputdimensions=[2, 2]),
        Case("ai.onnx.ml.Imputer", [[1, 0], [0, 0]], imputed_value_int64s=[7, 8]),
        Case("ai.onnx.ml.Normalizer", np.array([[1, -4, 2], [0, 0, 0]], np.int32), norm="MAX"),
        Case("ai.onnx.ml.Scaler", [[1, 2]], offset=[0.5], scale=[3.0]),
        Case("ai.onnx.ml.LinearRegressor", noise(2), coefficients=[1.0, 2.0, 3.0, 4.0], targets=2),
        Case("ai.onnx.ml.ZipMap", noise(2), classlabels_strings=["a", "b"]),
        Case(
            "ai.onnx.ml.SVMRegressor",
            noise(3, 2),
            coefficients=[1.0, 2.0],
            rho=[0.5],
            one_class=1,
            kernel_params=[0.0] * 3,
        ),
        Case(
            "ai.onnx.ml.SVMClassifier",
            noise(4, 2),
            outputs=2,
            coefficients=noise(6).tolist(),
            rho=[0.5, 0.0, 0.0],
            kernel_params=[0.0] * 3,
            classlabels_ints=[1, 2, 3],
        ),
    ],
    ids=repr,
)
def test_matches_onnxruntime(case):
    case.assert_matches_onnxruntime()


@pytest.mark.parametrize(
    ("attributes", "result", "feed"),
    [
        ("", "float", {3: 1.5, 1: -2.0}),
        ('<cast_to = "TO_STRING">', "string", {3: 1.5, 1: -2.0}),
        ('<cast_to = "TO_INT64", map_form = "SPARSE", max_map = 4>', "int64", {3: 15.5, 0: -2.0}),
    ],
)
def test_cast_map(attributes, result, feed):
    text = f"g (map(int64, float) x) => ({result}[1, N] y) {{ y = ai.onnx.ml.CastMap {attributes} (x) }}"
    model = parse(text, opsets='"": 22, "ai.onnx.ml": 3')
    assert_matches_onnxruntime(model, {"x": feed})


def test_probit_is_the_normal_quantile():
    p = np.array([[0], [1e-30], [0.001], [0.024], [0.025], [0.5], [0.9], [0.9999], [1]], np.float32)
    quantiles = [-np.inf, *map(statistics.NormalDist().inv_cdf, p[1:-1, 0].tolist()), np.inf]
    (y,) = Case("ai.onnx.ml.LinearRegressor", p, coefficients=[1.0], post_transform="PROBIT").run()
    assert_close(y[:, 0], np.array(quantiles, np.float32), 1e-6)


def test_one_row_of_coefficients_is_a_binary_margin():
    attributes = {"coefficients": [1.0], "intercepts": [-1.0], "classlabels_ints": [3, 4]}
    outputs = Case("ai.onnx.ml.LinearClassifier", ROWS[1::4, :1], outputs=2, **attributes).run()
    assert_close(outputs, [np.array([3, 4]), np.array([[0.5, -0.5], [-1, 1]], np.float32)])


def test_post_transform_1_is_softmax():
    powers = np.exp(ensemble().run()[0])
    assert_close(ensemble(post_transform=1).run(), [powers / powers.sum(axis=1, keepdims=True)])


def test_trees_take_integers_and_single_rows():
    assert_close(regressor(np.array([1, 3])).run(), regressor(ROWS[2:3]).run())


def test_an_empty_batch():
    assert_close(regressor(ROWS[:0]).run(), [np.empty((0, 2), np.float32)])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (regressor(nodes_truenodeids=[7, 0, 0, 0, 0, 1, 0, 0]), "cycle"),
        (regressor(nodes_truenodeids=[7, 8, 0, 0, 0, 1, 0, 0]), "tree 4 refers to node 8"),
        (regressor(nodes_nodeids=[0, 7, 2, 3, 3, 0, 1, 2]), "twice"),
        (regressor(nodes_featureids=[2, 1, 0, 0, 0, 1, 0, 0]), "read 3 features"),
        (regressor(nodes_featureids=[-1, 1, 0, 0, 0, 1, 0, 0]), "nodes_featureids"),
        (regressor(nodes_values=[0.5]), "nodes_values must have 8"),
        (regressor(nodes_modes=with_root_mode("BRANCH")), "nodes_modes"),
        (regressor(n_targets=1), "target and class ids"),
        (regressor(base_values=[1.0] * 3), "base_values"),
        (regressor(post_transform="SQUARE"), "post_transform"),
        (ensemble(nodes_truenodeids=[0, 1, 3]), "cycle"),
        (ensemble(nodes_falsenodeids=[0, 2, 5]), "nodes_falsenodeids"),
        (ensemble(tree_roots=[3]), "tree_roots"),
        (ensemble(membership_values=np.array([1.0])), "1 sets for 2"),
        (Case("ai.onnx.ml.ArrayFeatureExtractor", noise(5), [-1]), "indices"),
        (Case("ai.onnx.ml.OneHotEncoder", [1], cats_int64s=[2], zeros=0), "not among the categories"),
        (Case("ai.onnx.ml.Scaler", noise(2, 1), offset=[1.0, 2.0], scale=[1.0, 2.0]), "offset"),
        (Case("ai.onnx.ml.LinearRegressor", noise(2, 3), coefficients=[1.0, 2.0]), "takes 2 features"),
        (Case("ai.onnx.ml.ZipMap", noise(2, 3), classlabels_int64s=[1, 2]), "2 labels"),
    ],
)
def test_refuses(case, message):
    case.assert_refused(message)


def test_trees_refuse_an_unknown_attribute():
    regressor(pruning=1).assert_refused("pruning", clika.Status.UNIMPLEMENTED)
