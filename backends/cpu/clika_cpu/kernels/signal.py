"""Fourier transforms, windows and mel filters. A last axis of 1 holds real numbers, and of 2 complex ones."""

import numpy as np

from clika_core.backend import Array, element_type, invalid
from clika_cpu.kernels.arguments import checked_axis, checked_shape, integer, single
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.registry import kernel


@kernel("DFT")
def dft(
    x: Array, dft_length: Array | None = None, axis: Array | None = None, *, inverse: int = 0, onesided: int = 0
) -> Array:
    signal = _numbers(x)
    along = checked_axis(-2 if axis is None else integer("axis", axis), x.ndim)
    if along == signal.ndim:
        raise invalid("axis must not be the last, which holds the real and imaginary parts")
    length = None if dft_length is None else _positive(dft_length, "dft_length")
    if inverse and onesided:
        return np.fft.irfft(signal, length, along)[..., None].astype(x.dtype)
    return _parts(
        np.fft.ifft(signal, length, along) if inverse else _spectrum(signal, length, along, onesided), x.dtype
    )


@kernel("STFT")
def stft(
    x: Array, frame_step: Array, window: Array | None = None, frame_length: Array | None = None, *, onesided: int = 1
) -> Array:
    # PyTorch's exporter leaves out the last axis of a real signal.
    signal = widened(x) if x.ndim == 2 else _numbers(x)
    if signal.ndim != 2:
        raise invalid(f"the signal must have the shape [batch, length, 1 or 2], found {list(x.shape)}")
    if frame_length is not None:
        length = _positive(frame_length, "frame_length")
    else:
        length = signal.shape[1] if window is None else window.size
    if window is not None and window.shape != (length,):
        raise invalid(f"the window must have the shape [{length}], found {list(window.shape)}")
    if length > signal.shape[1]:
        raise invalid(f"a frame of {length} samples does not fit in a signal of {signal.shape[1]}")
    # In float32 a faint bin may cancel to exactly 0, and the phase that vocoders take of it, 0 / 0, is NaN.
    signal = signal.astype(np.result_type(signal, np.float64))
    frames = np.lib.stride_tricks.sliding_window_view(signal, length, axis=1)[:, :: _positive(frame_step, "frame_step")]
    return _parts(_spectrum(frames if window is None else frames * widened(window), length, -1, onesided), x.dtype)


def _spectrum(signal: Array, length: int | None, axis: int, onesided: int) -> Array:
    if onesided and np.iscomplexobj(signal):
        raise invalid("a one-sided transform needs a real input")
    return np.fft.rfft(signal, length, axis) if onesided else np.fft.fft(signal, length, axis)


def _numbers(x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise invalid(f"the input needs a signal axis and a last axis of 1 or 2, but has the shape {list(x.shape)}")
    x = widened(x)
    return x[..., 0] if x.shape[-1] == 1 else np.ascontiguousarray(x).view(np.result_type(x, np.complex64))[..., 0]


def _parts(numbers: Array, dtype: np.dtype) -> Array:
    return np.stack([numbers.real, numbers.imag], axis=-1).astype(dtype, copy=False)


def _positive(value: Array, name: str) -> int:
    if (number := integer(name, value)) < 1:
        raise invalid(f"{name} must be positive, found {number}")
    return number


def _cosine_window(weights: tuple[float, ...], size: Array, periodic: int, output_datatype: int) -> Array:
    """The sum of cos(0), cos(t), cos(2t), ... with `weights`, over one period."""
    dtype = element_type(output_datatype)
    (count,) = checked_shape([integer("size", size)], dtype)
    angles = 2 * np.pi * np.arange(count) / (count if periodic else count - 1)
    return (np.cos(np.outer(angles, range(len(weights)))) @ weights).astype(dtype)


@kernel("HannWindow")
def hann_window(size: Array, *, periodic: int = 1, output_datatype: int = 1) -> Array:
    return _cosine_window((0.5, -0.5), size, periodic, output_datatype)


@kernel("HammingWindow")
def hamming_window(
    size: Array, *, alpha: float = 0.54, beta: float = 0.46, periodic: int = 1, output_datatype: int = 1
) -> Array:
    return _cosine_window((alpha, -beta), size, periodic, output_datatype)


@kernel("BlackmanWindow")
def blackman_window(size: Array, *, periodic: int = 1, output_datatype: int = 1) -> Array:
    return _cosine_window((0.42, -0.5, 0.08), size, periodic, output_datatype)


@kernel("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Array,
    dft_length: Array,
    sample_rate: Array,
    lower_edge_hertz: Array,
    upper_edge_hertz: Array,
    *,
    output_datatype: int = 1,
) -> Array:
    bands, length = _positive(num_mel_bins, "num_mel_bins"), _positive(dft_length, "dft_length")
    bins_per_hertz = (length + 1) / _positive(sample_rate, "sample_rate")
    span = np.array(
        [single("lower_edge_hertz", lower_edge_hertz).item(), single("upper_edge_hertz", upper_edge_hertz).item()],
        float,
    )
    bins = np.arange(length // 2 + 1)[:, None]
    if not 0 <= span[0] <= span[1] < len(bins) / bins_per_hertz:
        raise invalid(f"the edges must rise from 0 to at most half the sample rate, but are {span.tolist()}")
    # ONNX's triangles have their corners on whole bins, at even steps of mel that stop one short of the upper edge.
    mels = np.linspace(np.log1p(span[0] / 700), np.log1p(span[1] / 700), bands + 2, endpoint=False)
    corners = np.floor(700 * np.expm1(mels) * bins_per_hertz)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return np.where(bins == peak, 1, slopes.clip(0)).astype(element_type(output_datatype))
