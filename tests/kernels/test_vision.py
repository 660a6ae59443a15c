"""Sampling, detection and image decoding."""

import io
import itertools

import numpy as np
import pytest
from PIL import Image
from support.oracle import Case, assert_close
from support.single_node import noise, whole

IMAGES = noise(2, 4, 7, 9)
REGIONS = np.array(
    [[0, 0, 8, 6], [1.5, 2.5, 1.7, 2.6], [-4, -3, 5.2, 12], [20, 20, 30, 30], [3.3, 1, 7.1, 4]], np.float32
)
ENTRIES = np.array([0, 1, 1, 0, 1])


def suppression(limit, overlap, *least_score, **attributes):
    boxes = np.abs(noise(2, 60, 4)) + np.float32(0.1)
    thresholds = (np.float32([value]) for value in (overlap, *least_score))
    return Case("NonMaxSuppression", boxes, noise(2, 3, 60), [limit], *thresholds, **attributes)


def max_roi_pool(entries=ENTRIES, **attributes):
    return Case("MaxRoiPool", IMAGES, np.column_stack([entries, REGIONS]).astype(np.float32), opset=21, **attributes)


@pytest.mark.parametrize(
    ("mode", "padding_mode", "align_corners"),
    list(itertools.product(["linear", "nearest", "cubic"], ["zeros", "border", "reflection"], [0, 1])),
)
def test_grid_sample(mode, padding_mode, align_corners):
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    Case("GridSample", IMAGES, 1.5 * noise(2, 5, 6, 2), **attributes).assert_matches_onnxruntime(2e-5)


@pytest.mark.parametrize(
    "case",
    [
        Case("GridSample", noise(1, 2, 3, 4, 5), noise(1, 2, 3, 2, 3), padding_mode="reflection"),
        Case("GridSample", IMAGES, noise(2, 5, 6, 2), opset=16, mode="bilinear"),
        *(Case("AffineGrid", noise(2, 2, 3), [2, 1, 4, 5], align_corners=corners) for corners in (0, 1)),
        Case("AffineGrid", noise(2, 3, 4), [2, 1, 3, 4, 5]),
        Case("DeformConv", IMAGES, noise(3, 4, 2, 2), 2 * noise(2, 8, 6, 8)),
        Case(
            "DeformConv",
            *(IMAGES, noise(6, 2, 3, 2), noise(2, 24, 4, 8), noise(6), noise(2, 12, 4, 8)),
            group=2,
            offset_group=2,
            strides=[2, 1],
            dilations=[1, 2],
            pads=[1, 0, 2, 1],
        ),
        Case("Col2Im", noise(2, 12, 12), [5, 6], [2, 3], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 2]),
        suppression(100, 0.3),
        suppression(4, 0.5, 0.8, center_point_box=1),
        suppression(0, 0.5),
        suppression(5, 0.5, 9.0),
        Case("RoiAlign", IMAGES, REGIONS, ENTRIES, opset=16, output_height=2, output_width=3),
        Case("RoiAlign", IMAGES, REGIONS, ENTRIES, opset=16, output_height=2, sampling_ratio=2, spatial_scale=0.5),
        Case("RoiAlign", IMAGES, REGIONS, ENTRIES, opset=16, output_width=3, mode="max"),
        Case("RoiAlign", IMAGES, REGIONS, ENTRIES, opset=10, output_width=3),
        max_roi_pool(pooled_shape=[2, 3]),
        max_roi_pool(pooled_shape=[7, 7], spatial_scale=0.5),
    ],
    ids=repr,
)
def test_matches_onnxruntime(case):
    case.assert_matches_onnxruntime(2e-5)


@pytest.mark.parametrize(("padding_mode", "expected"), [("zeros", [0, 0, 0]), ("border", [1, 3, 3])])
def test_positions_far_outside(padding_mode, expected):
    grid = np.float32([[[-np.inf], [1e30], [np.inf]]])
    case = Case("GridSample", np.float32([[[1, 2, 3]]]), grid, padding_mode=padding_mode)
    assert_close(case.run(), [np.float32([[expected]])])


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (Case("GridSample", IMAGES[:0], noise(0, 5, 6, 2)), (0, 4, 5, 6)),
        (Case("DeformConv", IMAGES[:0], noise(3, 4, 2, 2), noise(0, 8, 6, 8)), (0, 3, 6, 8)),
        (Case("RoiAlign", IMAGES, REGIONS[:0], ENTRIES[:0]), (0, 4, 1, 1)),
        (Case("NonMaxSuppression", noise(1, 0, 4), noise(1, 2, 0), [3]), (0, 3)),
        (Case("ImageDecoder", whole(0, 255, 40, dtype=np.uint8)), (0, 0, 3)),
    ],
)
def test_empty_results(case, shape):
    assert case.run()[0].shape == shape


def test_sixteen_bit_images_are_scaled():
    stream = io.BytesIO()
    Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16)).save(stream, "PNG")
    case = Case("ImageDecoder", np.frombuffer(stream.getvalue(), np.uint8), pixel_format="Grayscale")
    assert_close(case.run(), [np.uint8([[[0], [128], [255]]])])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("RoiAlign", IMAGES, REGIONS, ENTRIES - 1), "batch indices"),
        (Case("RoiAlign", IMAGES, np.full_like(REGIONS, np.nan), ENTRIES), "finite"),
        (max_roi_pool(ENTRIES + 1, pooled_shape=[2, 2]), "batch indices"),
        (suppression(5, 1.5), "iou_threshold"),
        (Case("GridSample", IMAGES, noise(1, 5, 6, 2)), "grid"),
        (Case("GridSample", IMAGES, noise(2, 5, 6, 2), padding_mode="wrap"), "padding_mode"),
        (Case("DeformConv", IMAGES, noise(3, 4, 2, 2), noise(2, 8, 8, 6)), "offset"),
        (Case("Col2Im", noise(1, 4, 5), [3, 3], [2, 2]), "shape"),
    ],
)
def test_refuses(case, message):
    case.assert_refused(message)
