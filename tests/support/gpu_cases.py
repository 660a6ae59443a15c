"""Cases for what only accelerators generate, and a small one for each family of their kernels."""

import numpy as np
from support.jit.cases import Case, anything, byte_weights, fed, integers, normal, uniform, weights
from support.jit.families import FAMILIES, few_bits, recurrent


def _updates():
    for reduction in ("add", "mul", "max", "min"):
        text = f'y = ScatterElements<axis=1, reduction="{reduction}">(a, i, u)'
        yield Case(text, a=normal("N", 5), i=integers(-5, 4, "N", "M"), u=uniform(0.9, 1.1, "N", "M"), tolerance=4)
    text = 'y = ScatterND<reduction="add">(a, i, u)'
    yield Case(
        text,
        a=anything(3, 4, "M", dtype=np.int32),
        i=integers(-3, 2, "N", 2),
        u=integers(-9, 9, "N", "M", dtype=np.int32),
    )
    # The copy joins the product's epilogue, and the slice after the scatter must not.
    text = "t = MatMul(a, w) s = ScatterND(t, i, u) c = Slice(s, zero, one) y = Neg(c) y1 = Relu(s)"
    operands = {"w": weights(8, 16), "i": fed([[0], [-2]]), "u": normal(2, 16), "zero": [0], "one": [1]}
    yield Case(text, a=normal("N+2", 8), tolerance=4, **operands)
    yield Case(
        "y = ScatterElements(a, i, u)",
        a=normal(4, "M", dtype=np.float16),
        i=fed([[3], [-4]]),
        u=normal(2, 1, dtype=np.float16),
    )
    for axis, attributes in ((0, ""), (1, "<exclusive=1>"), (-1, "<reverse=1>"), (0, "<exclusive=1, reverse=1>")):
        yield Case(f"y = CumSum{attributes}(a, axis)", a=integers(-99, 99, "N", "M"), axis=axis)
    yield Case("y = CumProd(a, axis)", opset=26, a=uniform(0.9, 1.1, "B", "N"), axis=1)
    for attributes in ("<axis=0>", "<largest=0>", ""):
        yield Case(f"y, y1 = TopK{attributes}(a, k)", a=integers(0, 9, "H", "W", dtype=np.int32), k=[5])
    edges = fed(np.float32([1, np.nan, -np.inf, 0, -0.0, np.inf, np.nan, 1]))
    yield Case("y, y1 = TopK(a, k) unused, y2 = TopK<largest=0>(a, k)", a=edges, k=[7])


def _extremes():
    # More operands than a kernel may have parameters, in a loop, in a reduction and in an epilogue.
    names = [f"a{i}" for i in range(36)]
    operands, listed = {name: normal("B", 16) for name in names}, ", ".join(names)
    yield Case(f"y = Sum({listed})", tolerance=4, **operands)
    yield Case(f"t = Sum({listed}) y = ReduceMax(t, axes)", axes=[1], tolerance=4, **operands)
    yield Case(f"t = MatMul(a0, w) y = Sum(t, {listed})", w=weights(16, 16), tolerance=4, **operands)
    yield Case("y = ReduceMean(a)", a=uniform(0.099, 0.101, 1 << 21))
    yield Case("y = Cast<to=10>(a)", a=fed(np.float64([1 + 2**-11 + 2**-40, 1 + 2**-11, -1e300, 1e-300])), tolerance=0)
    values = np.ones((1, 3, 4), np.float32)
    values[0, 1, 2] = np.inf
    text = "r = MatMul(q, k) s = Add(r, mask) p = Softmax(s) bad = IsNaN(p) w = Where(bad, zero, p) y = MatMul(w, v)"
    mask = fed(np.float32([[-np.inf] * 3, [0, 0, -np.inf], [np.nan, 0, 0]]))
    yield Case(text, q=normal(1, 3, 4), k=normal(1, 4, 3), v=fed(values), mask=mask, zero=0.0)


def _low_bit_products():
    shapes = (4, 32, 1120, 70, False), (4, 16, 44, 129, True), (2, 64, 192, 5, True), (8, 128, 256, 64, True)
    for *shape, zeros in shapes:
        yield _named(few_bits(*shape, zeros=zeros), f"matmul_{shape[0]}bit")


def _recurrences():
    yield recurrent("LSTM", 21, "bidirectional", complete=True)
    yield recurrent("GRU", 19, "reverse", layout=1, complete=True, more=", linear_before_reset=1")
    yield recurrent("GRU", 300, "bidirectional", complete=True)
    yield recurrent("RNN", 7)


def _named(case, kernel):
    case.kernel = kernel
    return case


OWN_FAMILIES = {
    family.__name__.lstrip("_"): list(family()) for family in (_updates, _extremes, _low_bit_products, _recurrences)
}
#: The CPU's cases of low bits have forms that the GPU backends leave to it, as they do experts.
GPU_FAMILIES = {name: cases for name, cases in FAMILIES.items() if name not in ("low_bits", "experts")} | OWN_FAMILIES

_IMAGE = normal("B", 6, "H", "W")
_ATTENTION = "t = Transpose<perm=[0, 2, 1]>(k) r = MatMul(q, t) s = Add(r, m) p = Softmax(s) y = MatMul(p, v)"
#: Each with the kernel that a GPU must compute it with.
SAMPLES = [
    _named(few_bits(4, 16, 40, 21, zeros=True), "matmul_4bit"),
    recurrent("GRU", 3, "bidirectional", complete=True),
    Case(_ATTENTION, kernel="attention", q=normal(2, 1, 5), k=normal(2, "4 * N", 5), v=normal(2, "4 * N", 3), m=0.5),
    Case(
        "t = Gather(a, i) y = Mul(t, t)", kernel="map", a=normal("N", 5, dtype=np.float16), i=integers("-N", "N-1", "M")
    ),
    Case("y = LayerNormalization(a, s, s)", kernel="reduce", a=normal("M", 77), s=weights(77), tolerance=3),
    Case("y = Softmax<axis=0>(a)", kernel="reduce", a=normal("N", "M")),
    Case("t = MatMul(a, w) y = Relu(t)", kernel="matmul", a=normal("M", 260), w=weights(260, 35), tolerance=4),
    Case("y = MatMul(a, b)", kernel="matmul", a=normal("B", "H", "M"), b=normal("B", "M", "W"), tolerance=4),
    Case("y = MatMulInteger(a, w)", kernel="matmul", a=anything("M", 21, dtype=np.uint8), w=byte_weights(21, 9)),
    Case(
        "y = Conv<group=2, pads=[1, 0, 2, 1]>(x, w)",
        kernel="convolution",
        x=_IMAGE,
        w=weights(14, 3, 3, 2),
        tolerance=4,
    ),
    Case(
        "y = ConvTranspose<strides=[2]>(x, w)",
        kernel="convolution",
        x=normal(1, 3, "H"),
        w=weights(3, 5, 3),
        tolerance=4,
    ),
    Case(
        "y = Conv<group=6, pads=[1, 1, 1, 1]>(x, w)", kernel="depthwise", x=_IMAGE, w=weights(6, 1, 3, 3), tolerance=4
    ),
    Case(
        "y = MaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1>(x)", kernel="pool", x=_IMAGE
    ),
    Case('y = Resize<mode="linear", axes=[2, 3]>(x, "", "", size)', kernel="map", x=_IMAGE, size=[4, 5], tolerance=3),
    Case(
        _ATTENTION,
        kernel="attention",
        q=normal(2, "M", 8),
        k=normal(2, "N", 8),
        v=normal(2, "N", 19),
        m=normal("N"),
        tolerance=4,
    ),
    Case(
        'y = ScatterElements<reduction="add">(a, i, u)',
        kernel="scatter",
        a=normal(3, "W"),
        i=integers(-3, 2, "H", "W"),
        u=normal("H", "W"),
        tolerance=4,
    ),
    Case("y = CumSum<reverse=1>(a, axis)", kernel="scan", a=integers(-9, 9, "H", "W"), axis=1),
    Case("y, y1 = TopK(a, k)", kernel="top_k", a=normal("H", "W"), k=[3]),
]
