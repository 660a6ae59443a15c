"""Random operators: their distributions, and what a seed promises."""

import numpy as np
import pytest
from onnx import TensorProto
from support.oracle import Case

import clika_core as clika

COUNT = 20_000


def cases(**seed):
    like = np.full(COUNT, 0.25, np.float32)
    float_seed = {name: float(value) for name, value in seed.items()}
    return [
        Case("RandomNormal", shape=[COUNT], mean=2.0, scale=0.5, **float_seed),
        Case("RandomNormalLike", like.astype(np.float16), **float_seed),
        Case("RandomUniform", shape=[COUNT], low=-1.0, high=2.0, dtype=TensorProto.DOUBLE, **float_seed),
        Case("RandomUniformLike", like, **float_seed),
        Case("Bernoulli", like, dtype=TensorProto.BOOL, **float_seed),
        Case("Multinomial", np.log(np.float32([[1, 2, 1]])), sample_size=COUNT, **float_seed),
        Case("Dropout", like, np.float32(0.2), True, **seed),
    ]


# The type, mean and variance that each of the cases should give.
MOMENTS = [
    (np.float32, 2, 0.25),
    (np.float16, 0, 1),
    (np.float64, 0.5, 0.75),
    (np.float32, 0.5, 1 / 12),
    (np.bool_, 0.25, 3 / 16),
    (np.int32, 1, 0.5),
    (np.float32, 0.25, 1 / 64),
]


@pytest.mark.parametrize(("case", "moments"), list(zip(cases(seed=1), MOMENTS, strict=True)), ids=repr)
def test_distributions(case, moments):
    (y,), (dtype, mean, variance) = case.run(), moments
    assert (y.dtype, y.size) == (dtype, COUNT)
    assert y.mean(dtype=float) == pytest.approx(mean, abs=4 * (variance / COUNT) ** 0.5)
    assert y.var(dtype=float) == pytest.approx(variance, rel=0.05)


@pytest.mark.parametrize(("case", "other"), list(zip(cases(seed=1), cases(seed=2), strict=True)), ids=repr)
def test_a_seed_repeats_a_stream_that_goes_on_between_runs(case, other):
    with clika.load(case.model()) as graph:
        first, second = graph.run(case.feeds), graph.run(case.feeds)
    assert np.array_equal(first, case.run())
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, other.run())


@pytest.mark.parametrize("case", cases(), ids=repr)
def test_draws_differ_without_a_seed(case):
    assert not np.array_equal(case.run(), case.run())


def test_uniform_draws_stay_below_the_upper_end():
    assert Case("RandomUniform", shape=[COUNT], dtype=TensorProto.FLOAT16, seed=0.0).run()[0].max() < 1


def test_impossible_classes_are_never_drawn():
    logits = np.float32([[-np.inf, 5, -np.inf], [900, 0, -np.inf], [-np.inf, -np.inf, 0]])
    assert (Case("Multinomial", logits, sample_size=100, seed=0.0).run()[0].T == [1, 0, 2]).all()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("Bernoulli", np.float32([1.5])), "probabilities"),
        (Case("Dropout", np.float32([1]), np.float32(1), True), "ratio"),
        (Case("Multinomial", np.float32([[np.nan, 0]])), "NaN"),
        (Case("RandomNormal", shape=[-1]), "negative"),
    ],
)
def test_refuses(case, message):
    case.assert_refused(message)
