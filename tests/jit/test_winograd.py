"""An output of Winograd's convolution depends only on its own window, and counts are exact."""

import numpy as np
import pytest
from support.jit.cases import Case, fed, normal, weights

import clika_core as clika

#: The input's shape without the batch, the filters' shape, and the dilation.
LAYERS = {
    "image": ((35, 27, 30), (43, 35, 3, 3), 1),
    "signal": ((64, 200), (64, 64, 7), 1),
    "signal in pieces": ((70, 200), (80, 70, 11), 3),
    "volume": ((49, 4, 20, 23), (50, 49, 3, 3, 3), 1),
}


def _case(shape, w, dilation=1, **options):
    pads = [size // 2 * dilation for size in w.shape[2:]] * 2
    text = f"y = Conv<pads={pads}, dilations={[dilation] * (w.ndim - 2)}>(x, w, bias)"
    return Case(text, x=normal("B", *shape), w=w, bias=weights(len(w)), **options)


def _exact(x, w, dilation=1):
    """Without the bias, in float64."""
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *((size // 2 * dilation,) * 2 for size in w.shape[2:])])
    total = 0
    with np.errstate(invalid="ignore"):
        for tap in np.ndindex(w.shape[2:]):
            under = (slice(at * dilation, at * dilation + size) for at, size in zip(tap, x.shape[2:], strict=True))
            total = total + np.tensordot(w[(..., *tap)].astype(float), padded[(..., *under)], (1, 1))
    return total.swapaxes(0, 1)


def _with_outliers(shape):
    """A row of the batch for each kind. The first is ordinary."""
    fills = [0, 1e-6, -9999, 1e20, 1e35, np.inf, np.nan]
    x = normal(1 + 2 * len(fills), *shape).array()
    for row, fill in enumerate(fills, 1):
        x[row, ..., 9 : shape[-1] * 2 // 3] = fill
        x[-row].flat[[0, x[0].size // 2 + 7 * row, -1]] = fill
    return x


@pytest.mark.parametrize("layer", LAYERS)
def test_an_outputs_error_is_bounded_by_its_own_window(layer):
    shape, filters, dilation = LAYERS[layer]
    case, x = _case(shape, w := weights(*filters), dilation), _with_outliers(shape)
    bias = case.constants["bias"].reshape(-1, *[1] * (w.ndim - 2))
    with clika.load(case.model(True), threads=1) as graph, clika.load(case.model(True), threads=3) as threaded:
        (y,) = graph.run([x])
        assert any("winograd" in node.kernel for node in graph.placement_report())
        np.testing.assert_array_equal(threaded.run([x])[0], y)
        np.testing.assert_array_equal(graph.run([x[[0] * len(x)]])[0][0], y[0])
    expected, magnitudes = _exact(x, w, dilation) + bias, _exact(abs(x), abs(w), dilation)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(y[~finite], expected[~finite])
    assert (abs(y[finite] - expected[finite]) <= 1e-5 * magnitudes[finite] + 1e-7 * abs(expected[finite])).all()
    assert (magnitudes == 0).any()
    np.testing.assert_array_equal(y[magnitudes == 0], expected[magnitudes == 0])


def test_a_channel_in_large_units_hides_no_fill_value_in_another():
    x, w = normal(1, 32, 24, 24).array(), weights(32, 32, 3, 3)
    x[:, 0] *= 1e6
    w[:, 0] /= 1e6
    x[:, 1:, :, 14:] = -9999
    ((y,),) = Case("y = Conv<pads=[1,1,1,1]>(x, w)", kernel="winograd", x=fed(x), w=w).compiled(False)
    np.testing.assert_allclose(y[..., :13], _exact(x, w)[..., :13], atol=1e-4)


def _counted(w):
    mask = np.ones((1, 32, 24, 24), np.float32)
    mask[..., 5:14, 7:18] = 0
    ((y,),) = Case("y = Conv<pads=[1,1,1,1]>(x, w)", x=fed(mask), w=w.astype(np.float32)).compiled(False)
    return y, _exact(mask, w)


@pytest.mark.parametrize("unit", [1, 0.5, 2**-20, 1001])
def test_whole_multiples_of_a_unit_are_counted_exactly(unit):
    np.testing.assert_array_equal(*_counted(np.random.default_rng(0).integers(-50, 50, (32, 32, 3, 3)) * unit))


def test_one_box_among_trained_filters_gives_equal_sums_for_equal_counts():
    w = weights(32, 32, 3, 3)
    w[5] = 1 / 9
    y, expected = _counted(w)
    assert len(np.unique(y[0, 5])) == len(np.unique(expected[0, 5].round(3)))


@pytest.mark.parametrize("masked", [np.s_[:], np.s_[3:4]], ids=["every filter", "one filter"])
def test_a_causal_filter_ignores_what_lies_under_its_zeros(masked):
    w, x = weights(64, 64, 7), normal(2, 64, 200).array()
    w[masked, :, 4:] = 0
    x[1, :, :101] = x[0, :, :101]
    ((y,),) = Case("y = Conv<pads=[3,3]>(x, w)", x=fed(x), w=w).compiled(False)
    np.testing.assert_array_equal(y[0, masked][:, :101], y[1, masked][:, :101])


@pytest.mark.parametrize("weight", [np.inf, np.nan, 3e38])
def test_a_huge_weight_reaches_only_its_own_products(weight):
    w = weights(32, 32, 3, 3)
    w[3, 4, 1, 2] = weight
    Case("y = Conv(x, w)", x=normal(1, 32, 24, 24, scale=0.1), w=w, tolerance=3).check(False)
