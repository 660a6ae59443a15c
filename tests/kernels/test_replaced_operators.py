"""Early experimental operators, and those of com.microsoft that become standard ones, against ONNX Runtime."""

import numpy as np
import pytest
from support.microsoft import microsoft, quantized, scales
from support.oracle import Case, assert_close, other_noise
from support.single_node import f32, noise, whole

import clika_core as clika

X = noise(2, 3, 6, 5)
PIXELS = np.moveaxis(noise(2, 4, 6, 5), 1, -1)


def early(op_type, *inputs, **attributes):
    return Case(op_type, *inputs, opset=7, **attributes)


def qlinear_conv(*image, constants=(3,), dtype=np.uint8, **attributes):
    weights = quantized(4, 3, *[2] * (len(image) - 2), dtype=np.int8), scales(4), np.zeros(4, np.int8)
    inputs = quantized(*image, dtype=dtype), f32(0.02), dtype(7), *weights, f32(0.05), dtype(9)
    return microsoft("QLinearConv", *inputs, whole(-99, 99, 4, dtype=np.int32), constants=constants, **attributes)


def compiled(case):
    with clika.load(case.model()) as graph:
        return graph.run(case.feeds)


@pytest.mark.parametrize(
    "case",
    [
        early("Scale", X, scale=2.5),
        early("Affine", X),
        early("Affine", X, alpha=2.0, beta=-1.0),
        early("ImageScaler", X, scale=0.5, bias=[1.0, 2.0, 3.0]),
        early("ScaledTanh", X, alpha=2.0, beta=0.5),
        early("ParametricSoftplus", X * 99, alpha=2.0, beta=0.5),
        early("Crop", X, border=[1, 2, 0, 1]),
        early("Crop", X, border=[1, 2, 0, 0], scale=[3, 2]),
        early("DynamicSlice", X, [1, -2], [9, 3]),
        early("DynamicSlice", X, *np.array([[1], [-1], [3]], np.int32)),
        early("ThresholdedRelu", X, alpha=0.5),
        early("MemcpyToHost", X),
        early("MemcpyFromHost", X),
        *(early("MeanVarianceNormalization", X, across_channels=a, normalize_variance=n) for a, n in np.ndindex(2, 2)),
        microsoft("SampleOp", X),
        microsoft("Trilu", X, -1, upper=0),
        microsoft("GridSample", X, noise(2, 2, 3, 2)),
        microsoft("GridSample", X, noise(2, 2, 3, 2), mode="bicubic", padding_mode="border", align_corners=1),
        microsoft("GatherND", X, np.array([[1, -1], [0, 2]], np.int32)),
        microsoft("ExpandDims", X, np.int32(-2)),
        microsoft("Pad", X[0, 0], [[1, 0, 2, -1]], f32([4])),
        microsoft("Pad", X[0, 0], [1, 0, 2, 1], mode="reflect"),
        microsoft("Range", f32(1), f32(4.5)),
        microsoft("Range", *np.array([[9], [1], [-3]], np.int16)),
        microsoft("Unique", f32([2, 1, 1, 3, 4, 3]), outputs=3),
        microsoft("NhwcMaxPool", quantized(2, 6, 5, 3), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1),
        microsoft("NhwcMaxPool", quantized(2, 9, 3, dtype=np.int8), kernel_shape=[2], pads=[1, 0], dilations=[2]),
        qlinear_conv(2, 3, 6, 5),
        qlinear_conv(2, 6, 5, 3, channels_last=1, pads=[1, 0, 1, 1]),
        qlinear_conv(2, 6, 3, channels_last=1, kernel_shape=[2], dtype=np.int8),
        qlinear_conv(2, 6, 5, 3, channels_last=1, constants=()),
    ],
    ids=repr,
)
def test_matches_onnxruntime(case):
    expected, tolerance = case.run_onnxruntime(), 1 if case.op_type == "QLinearConv" else 1e-5
    assert_close(case.run(), expected, tolerance)
    assert_close(compiled(case), expected, tolerance)


# ONNX Runtime has the following on GPUs only, so it runs their standard forms here.


def standard(op_type, *inputs, **attributes):
    return Case(op_type, *inputs, **attributes).run_onnxruntime()[0]


def test_convolutions_with_the_channels_last():
    w, bias = noise(3, 4, 2, 2), noise(3)
    expected = np.moveaxis(standard("Conv", np.moveaxis(PIXELS, -1, 1), w, bias), 1, -1)
    assert_close(microsoft("NhwcConv", PIXELS, np.moveaxis(w, 1, -1), bias, constants=[1]).run(), [expected])
    fused = microsoft("NhwcFusedConv", PIXELS, w, bias, expected, activation="Relu")
    assert_close(fused.run(), [np.maximum(2 * expected, 0)])


@pytest.mark.parametrize("skip", [other_noise(*PIXELS.shape), noise(2, 4), noise(2, 1, 1, 4)])
def test_group_norms(skip):
    gamma, beta, bias = (other_noise(4, seed=seed) for seed in range(3))
    total = PIXELS + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
    planes = np.moveaxis(total, -1, 1)
    normed = standard("GroupNormalization", planes, gamma, beta, num_groups=2)
    plain = microsoft("GroupNorm", planes, gamma, beta, groups=2, activation=0, channels_last=0)
    assert_close(plain.run(), [normed])
    fused = microsoft("SkipGroupNorm", PIXELS, gamma, beta, skip, bias, groups=2, activation=1, outputs=2)
    assert_close(fused.run(), [np.moveaxis(normed / (1 + np.exp(-normed)), 1, -1), total])


def test_fusions_of_diffusion_models():
    x, bias, w = noise(2, 3, 8), noise(8), noise(8, 8)
    assert_close(microsoft("BiasAdd", x, bias, x).run(), [x + bias + x])
    value, gate = np.split(x + bias, 2, axis=-1)
    assert_close(microsoft("BiasSplitGelu", x, bias).run(), [value * standard("Gelu", gate)])
    assert_close(microsoft("GemmFastGelu", x, w, bias).run(), [standard("Gelu", x @ w + bias, approximate="tanh")])


def test_a_crop_needs_four_borders():
    early("Crop", X, border=[1, 2]).assert_refused("border must be 4")
