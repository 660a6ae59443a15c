"""Ordinary graphs on extreme values, which a fast algorithm or a narrow type turns into wrong answers."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from clika_core.conformance._comparison import Tolerance
from clika_core.conformance._suites.field.building import F16, F32, F64, Example, case_with_variants, ints, model
from clika_core.conformance._suites.field.formulas import conv2d

_DIVIDE_AND_SCALE = "padded = Add(size, epsilon)  root = Sqrt(padded)  unit = Div(d, root)  y = Mul(unit, gain)"
_MEAN = "size = ReduceMean<axes=[-1]>(square)"
_NORMS = {
    "layer norm by Pow": f"mean = ReduceMean<axes=[-1]>(x)  d = Sub(x, mean)  square = Pow(d, two) {_MEAN}",
    "RMS norm by Pow": f"d = Identity(x)  square = Pow(d, two) {_MEAN}",
    "RMS norm by Mul": f"d = Identity(x)  square = Mul(d, d) {_MEAN}",
    "L2 norm": "d = Identity(x)  square = Pow(d, two)  size = ReduceSum(square, last)",
}
_NORM_IN_FLOAT32 = f"""
    d = Cast<to=1>(x)  square = Mul(d, d) {_MEAN}  padded = Add(size, epsilon32)  root = Sqrt(padded)
    wide = Div(d, root)  unit = Cast<to=10>(wide)  y = Mul(unit, gain)"""


@case_with_variants(Tolerance(relative=1e-2, absolute=5e-3))
def fp16_spelled_out_norms_survive_outliers(rng: Generator) -> Iterator[tuple[str, Example]]:
    # The square of an activation above 256 is no float16.
    bodies = {label: f"{start} {_DIVIDE_AND_SCALE}" for label, start in _NORMS.items()}
    bodies |= {"RMS norm in float32": _NORM_IN_FLOAT32, "layer norm as one node": "y = LayerNormalization(x, gain)"}
    gain = rng.standard_normal(384).astype(F16)
    for label, body in bodies.items():
        m = model(
            f"g (float16[B,T,384] x) => (float16[B,T,384] y) {{ {body} }}",
            gain=gain,
            two=F16(2),
            epsilon=F16(1e-5),
            epsilon32=F32(1e-5),
            last=ints(-1),
        )
        sets = []
        for peak in (100, 300, 800):
            x = (rng.standard_normal((2, 9, 384)) * 4).astype(F16)
            x[:, ::3, 7] = peak
            d = x.astype(F64)
            if label.startswith("layer"):
                d -= d.mean(-1, keepdims=True)
            size = (np.sum if label == "L2 norm" else np.mean)(d * d, -1, keepdims=True)
            sets.append(([x], [d / np.sqrt(size + 1e-5) * gain]))
        yield label, (m, sets)


@case_with_variants(Tolerance(relative=1e-4, absolute=1e-3))
def conv_output_depends_only_on_its_window(rng: Generator) -> Iterator[tuple[str, Example]]:
    # The right part of the image is a "no data" value. Winograd's tiles must not carry it into the left part.
    layers = {"3x3": ((3, 3), [1, 1, 1, 1], (28, 28), 18), "causal 1x7": ((1, 7), [0, 6, 0, 0], (1, 400), 201)}
    for label, (kernel, pads, size, edge) in layers.items():
        w = (rng.standard_normal((64, 64, *kernel)) / np.sqrt(64 * np.prod(kernel))).astype(F32)
        untouched = edge - pads[3]
        m = model(
            f"""g (float[1,64,H,W] x) => (float[1,64,H,V] left) {{
                y = Conv<pads={pads}>(x, w)
                left = Slice(y, start, end, axis)
            }}""",
            w=w,
            start=ints(0),
            end=ints(untouched),
            axis=ints(3),
        )
        clean = rng.standard_normal((1, 64, *size)).astype(F32)
        left = conv2d(clean, w, pads=pads)[..., :untouched]
        fills = (0, -9999, -32768, 1e20, 9.97e36, np.finfo(F32).min)
        yield label, (m, [([np.where(np.arange(size[1]) < edge, clean, fill)], [left]) for fill in fills])


@case_with_variants()
def convolving_a_mask_counts_exactly(rng: Generator) -> Iterator[tuple[str, Example]]:
    m = model(
        """g (float[1,64,64,64] mask) => (bool[1,64,64,64] empty, bool[1,64,64,64] full) {
            count = Conv<pads=[1,1,1,1]>(mask, ones)
            empty = Equal(count, none)
            full = Equal(count, all)
        }""",
        ones=np.ones((64, 64, 3, 3), F32),
        none=F32(0),
        all=F32(576),
    )
    mask = np.ones((1, 64, 64, 64))
    mask[..., 13:42, 17:50] = 0
    count = conv2d(mask, np.ones((1, 64, 3, 3)), pads=(1, 1, 1, 1)).repeat(64, 1)
    yield "a hole in ones", (m, [([mask], [count == 0, count == 576])])


@case_with_variants()
def subnormal_epsilon_survives_dead_weights(rng: Generator) -> Iterator[tuple[str, Example]]:
    # Subnormal weights may count as zero, but the subnormal bound after them may not.
    w = np.abs(rng.standard_normal((64, 64))).astype(F32)
    w[:, :8] = 1e-41
    m = model(
        """g (float[4,64] x) => (float[4,64] y) {
            product = MatMul(x, w)
            positive = Max(product, epsilon)
            y = Log(positive)
        }""",
        w=w,
        epsilon=F32(1e-38),
    )
    yield "zero input", (m, [([np.zeros((4, 64))], [np.full((4, 64), np.log(1e-38))])])


@case_with_variants()
def transposed_conv_keeps_an_infinite_weight_from_the_border(rng: Generator) -> Iterator[tuple[str, Example]]:
    # Multiplying the weight by padding would give NaN where the right result is a number.
    w = np.ones((4, 4, 4, 4), F32)
    w.flat[0] = np.inf
    m = model(
        "g (float[1,4,8,8] x) => (float[1,4,16,16] y) { y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w) }", w=w
    )
    uncropped = np.zeros((1, 4, 18, 18))
    for i, j in np.ndindex(8, 8):
        uncropped[0, :, 2 * i : 2 * i + 4, 2 * j : 2 * j + 4] += w.sum(0)
    yield "stride 2", (m, [([np.ones((1, 4, 8, 8))], [uncropped[..., 1:-1, 1:-1]])])
