"""STFT of short frames, as a product with the windowed basis. Longer frames are quicker through numpy's FFT."""

from __future__ import annotations

import numpy as np

from clika_core.backend import KernelSet, Node
from clika_core.loops import Builder, Strides, Tensor, dims, product
from clika_cpu.jit.codegen.values import F64

LONGEST_FRAME = 512

lowering = KernelSet(family="kernel")


def _unsuitable(node: Node) -> str | None:
    signal, window = node.input(0), node.input(2)
    if signal is None or signal.shape is None or signal.shape[2:] not in ((), (1,)):
        return "no generated kernel for a complex signal"
    if window is not None and window.constant is None:
        return "its window is not a constant"
    return "numpy's FFT is quicker for such long frames" if node.attributes["length"] > LONGEST_FRAME else None


@lowering("STFT", declines=_unsuitable)
def stft(b: Builder, x: Tensor, _: Tensor, window: Tensor | None = None, *__: Tensor, length: int, step: int) -> Tensor:
    """In float32 a faint bin may cancel to exactly 0, and the phase that vocoders take of it, 0 / 0, is NaN."""
    batch, count, bins = b.shape[:3]
    signal = b.operand(x.reshape(x.shape[:2]).cast(F64), plain=[0, 1], contiguous=1)
    strides = Strides.of((batch, count, length), (signal.strides.plain()[0], step, 1), signal.strides.offset)
    frames = b.read(signal.through(strides), (batch, count, length))
    weights = np.ones(length) if window is None else np.asarray(window.constant(), F64)
    basis = np.ascontiguousarray(np.fft.fft(np.diag(weights))[:, : dims.static(bins)]).view(F64)
    return product(frames, b.constant(basis)).reshape((batch, count, bins, 2))
