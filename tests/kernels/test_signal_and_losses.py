"""Fourier transforms, windows, mel filters and losses."""

import numpy as np
import pytest
from support.oracle import Case, assert_close
from support.single_node import noise, whole


def mel(bands, length, rate, low, high):
    return Case("MelWeightMatrix", bands, length, rate, np.float32(low), np.float32(high))


@pytest.mark.parametrize(
    "case",
    [
        Case("DFT", noise(2, 6, 1)),
        Case("DFT", noise(2, 6, 3, 2), 8, 1, inverse=1),
        Case("DFT", noise(2, 7, 1), 4, onesided=1),
        Case("DFT", noise(2, 5, 3, 2), opset=17),
        Case("STFT", noise(2, 30, 1), 4, noise(8)),
        Case("STFT", noise(2, 30), 7, None, 10),
        Case("STFT", noise(1, 20, 2), 4, None, 8, onesided=0),
        *(Case(f"{name}Window", 9, periodic=flag) for name in ("Hann", "Hamming", "Blackman") for flag in (0, 1)),
        mel(40, 512, 16000, 20, 7600),
        mel(80, 400, 16000, 0, 8000),
        Case("SoftmaxCrossEntropyLoss", noise(4, 5, 3), whole(0, 4, 4, 3), np.abs(noise(5)), outputs=2),
        Case("SoftmaxCrossEntropyLoss", noise(3, 5), [1, -100, 4], ignore_index=-100, reduction="none"),
        Case("NegativeLogLikelihoodLoss", noise(4, 5), [1, 2, 2, 0], ignore_index=2, reduction="sum"),
    ],
    ids=repr,
)
def test_matches_onnxruntime(case):
    case.assert_matches_onnxruntime(2e-5)


@pytest.mark.parametrize("length", [6, 7])
def test_a_one_sided_transform_can_be_undone(length):
    x = noise(2, length, 1, dtype=np.float64)
    (spectrum,) = Case("DFT", x, onesided=1).run()
    assert_close(Case("DFT", spectrum, length, onesided=1, inverse=1).run(), [x], 1e-12)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("DFT", noise(2, 6, 3)), "last axis"),
        (Case("DFT", noise(2, 6, 1), None, -1), "axis"),
        (Case("DFT", noise(2, 6, 2), onesided=1), "real input"),
        (Case("STFT", noise(1, 6, 1), -1, None, 4), "frame_step"),
        (Case("STFT", noise(1, 6, 1), 1, None, 7), "does not fit"),
        (Case("HannWindow", -1), "negative"),
        (mel(8, 16, 8000, 0, 8000), "half the sample rate"),
        (Case("NegativeLogLikelihoodLoss", noise(2, 5), [1, -1]), "targets"),
    ],
)
def test_refuses(case, message):
    case.assert_refused(message)


def test_a_faint_bin_of_an_stft_does_not_cancel_to_zero():
    (spectrum,) = Case("STFT", np.float32([[[1], [-1], [1e-9], [0]]]), 4).run()
    assert spectrum.dtype == np.float32
    np.testing.assert_allclose(spectrum[0, 0, 0], [1e-9, 0], rtol=1e-6)
