"""Real exports of scikit-learn's estimators, against ONNX Runtime."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn import ensemble, linear_model, preprocessing, svm, tree
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from support.oracle import assert_matches_onnxruntime, other_noise
from support.single_node import noise, texts, whole

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

X, UNSEEN = noise(80, 5), other_noise(40, 5)
SCORE = X[:, 0] - X[:, 1] * X[:, 2] + 0.3 * noise(80)
LABELS = {
    "binary": (SCORE > 0).astype(np.int64),
    "strings": np.array(["a", "b", "c", "d"])[np.digitize(SCORE, [-1, 0, 1])],
}


def check(estimator, x, y, unseen, **options):
    if "random_state" in estimator.get_params():
        estimator.set_params(random_state=0)
    model = to_onnx(estimator.fit(x, y), x[:1], **options)
    assert_matches_onnxruntime(model, {"X": unseen}, 1e-4)


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize(
    "estimator",
    [
        tree.DecisionTreeClassifier(),
        ensemble.RandomForestClassifier(7),
        ensemble.ExtraTreesClassifier(7, max_depth=3),
        ensemble.GradientBoostingClassifier(n_estimators=5),
        ensemble.AdaBoostClassifier(n_estimators=3),
        linear_model.LogisticRegression(),
        linear_model.RidgeClassifier(),
        svm.LinearSVC(),
        svm.SVC(),
        svm.SVC(probability=True),
        svm.SVC(kernel="poly", coef0=0.5),
        svm.SVC(kernel="sigmoid"),
        svm.SVC(kernel="linear", probability=True),
        GaussianNB(),
        KNeighborsClassifier(3),
    ],
    ids=str,
)
def test_classifiers(estimator, labels):
    check(estimator, X, LABELS[labels], UNSEEN)


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (tree.DecisionTreeRegressor(), X[:, :2] ** 2),
        (tree.DecisionTreeRegressor(), np.ones(len(X))),
        (ensemble.RandomForestRegressor(5), SCORE),
        (ensemble.GradientBoostingRegressor(n_estimators=5), SCORE),
        (linear_model.LinearRegression(), X[:, :2] ** 2),
        (svm.SVR(), SCORE),
        (svm.LinearSVR(), SCORE),
        (svm.OneClassSVM(), None),
        (preprocessing.StandardScaler(), None),
        (preprocessing.RobustScaler(), None),
        (preprocessing.Binarizer(threshold=0.3), None),
        (preprocessing.Normalizer("l1"), None),
        (preprocessing.Normalizer("l2"), None),
        (preprocessing.KBinsDiscretizer(3, encode="onehot-dense", strategy="uniform"), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_regressors_and_transformers(estimator, y):
    check(estimator, X, y, UNSEEN)


def test_isolation_forest():
    check(ensemble.IsolationForest(n_estimators=3), X, None, UNSEEN, target_opset={"": 18, "ai.onnx.ml": 3})


def test_pipeline_with_missing_values():
    columns = ColumnTransformer([("a", SimpleImputer(), [0, 3]), ("b", SimpleImputer(strategy="median"), [1, 2])])
    pipeline = make_pipeline(columns, preprocessing.StandardScaler(), linear_model.LogisticRegression())
    check(pipeline, np.where(X > 1.5, np.nan, X), LABELS["strings"], np.where(UNSEEN > 1, np.nan, UNSEEN))


@pytest.mark.parametrize("values", [texts(["ant", "bee", "café", "dog"]), np.array([3, 1, 40, 7])])
@pytest.mark.parametrize(
    "encoder",
    [
        preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
    ],
    ids=str,
)
def test_category_encoders(encoder, values):
    check(encoder, values[whole(0, 2, 20, 2)], None, values[whole(0, 3, 10, 2)])


def test_dictionaries():
    vectorizer = DictVectorizer().fit([{"a": 1.0, "b": 2.0}, {"c": 3.0}])
    model = to_onnx(vectorizer, initial_types=[("X", DictionaryType(StringTensorType([1]), FloatTensorType([1])))])
    assert_matches_onnxruntime(model, {"X": {"c": 4.0, "unknown": 5.0, "a": 0.5}})


def test_text_pipeline():
    corpus = texts(["The cat sat on the mat", "A dog, and a cat!", "the dog sat", "Mats and cats"])
    counter = CountVectorizer(ngram_range=(1, 2), stop_words=["and"])
    pipeline = make_pipeline(counter, TfidfTransformer(), linear_model.LogisticRegression()).fit(corpus, [0, 1, 1, 0])
    model = to_onnx(
        pipeline, initial_types=[("X", StringTensorType([None, 1]))], options={id(counter): {"locale": "C"}}
    )
    assert_matches_onnxruntime(model, {"X": texts([["the CAT sat, the dog sat"], ["zebra"], ["mats"]])})
