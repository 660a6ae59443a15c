"""Cases for the less common operators."""

import itertools

import numpy as np
from support.jit.cases import Case, anything, byte_weights, fed, integers, normal, uniform, weights
from support.jit.families import each
from support.single_node import NEWEST_OPSET

MS, ML = "com.microsoft.", "ai.onnx.ml."
IMAGE = normal("B", 5, "H", "W")


def _fused():
    x = normal("B", "N", 21, scale=2)
    yield Case(
        f"y = {MS}Gelu(x) y1 = {MS}BiasGelu(x, c) y2 = {MS}FastGelu(x, c) y3 = {MS}QuickGelu(x)", x=x, c=weights(21)
    )
    text = f"y = {MS}FusedMatMul<alpha=0.5, transB=1>(x, x) y1 = {MS}FusedMatMul<transA=1, transBatchA=1>(x, z)"
    yield Case(text, x=x, z=normal("N", "B", 3), tolerance=4)
    for activation in ('"Tanh"', '"HardSigmoid", activation_beta=0.3', '"Selu", activation_gamma=2.0'):
        text = f"y = {MS}FusedGemm<transB=1, activation={activation}>(x, w, c)"
        yield Case(text, x=normal("N", 9), w=weights(18, 9), c=weights(18))
    text = f'y = {MS}FusedConv<pads=[1, 1, 1, 1], activation="Clip", activation_params=[-0.5, 6.0]>(x, w, c, x)'
    yield Case(text, x=IMAGE, w=weights(5, 5, 3, 3), c=weights(5))
    yield Case("y = GeGLU(x, z) y1 = SwiGLU<alpha=1.5>(x, z)", x=x, z=x, opset=NEWEST_OPSET)
    layer = {"x": normal("B", 18, "N"), "w": weights(18, 1, 4), "c": weights(18), "opset": NEWEST_OPSET}
    yield Case('y, y1 = CausalConvWithState<activation="silu">(x, w, c, s)', s=normal("B", 18, 3), **layer)
    yield Case("y, y1 = CausalConvWithState<dilation=2>(x, w)", **layer)
    text = "y = Gemm(x, w, c) y1 = Gemm<transA=1>(z, w) y2 = Gemm<transA=1>(v, w)"
    yield Case(text, x=x, z=normal(2, 21, "N"), v=normal(21), w=weights(21, 5), c=weights(5), opset=NEWEST_OPSET)


def _hybrid():
    x = normal("B", "N", 36, scale=2)
    yield Case(f"y = {MS}GatedAdd(x, z, gate)", x=x, z=x, gate=normal("B", "N", 1))
    text = f'y = {MS}GatedRMSNorm(x, w, z) y1 = {MS}GatedRMSNorm<activation="sigmoid", epsilon=0.1>(x, whole, z)'
    yield Case(text, x=x, z=x, w=weights(18), whole=weights(36))
    text = f"y, y1 = {MS}LinearAttentionGate(x, c, w, z) y2 = {MS}LinearAttentionGate(z, c, w)"
    yield Case(text, x=x, z=x, c=weights(36), w=weights(36))
    tables = {"cos": weights(200, 6), "sin": weights(200, 6)[::-1], "at": integers(0, 199, 3, "B", "N")}
    for attributes, rotated in (
        ("mrope_section=[1, 2, 3]", x),
        ("mrope_section=[3, 2, 1], mrope_layout=1, interleaved=1, scale=0.5", normal("B", 3, "N", 12)),
        ("mrope_section=[3, 0, 1], mrope_layout=1, num_heads=2, rotary_embedding_dim=8", x),
        ("mrope_section=[0, 1, 0], num_heads=3, rotary_embedding_dim=2", x),
    ):
        yield Case(f"y = {MS}MRotaryEmbedding<{attributes}>(x, at, cos, sin)", x=rotated, **tables)


def _quantized():
    layer = {"w": byte_weights(30, 18), "ws": uniform(0.01, 0.02, 18).array(), "wz": byte_weights(18), "c": weights(18)}
    scales = {"s": 0.05, "z": np.uint8(110), "t": 0.0731, "u": np.uint8(99)}
    rows = anything("N", 30, dtype=np.uint8)
    yield Case(f"y = {MS}DynamicQuantizeMatMul(x, w, ws, wz, c)", x=normal("B", "N", 30), **layer)
    yield Case(f"y = {MS}MatMulIntegerToFloat(x, w, s, ws, z, wz, c)", x=rows, **layer, **scales)
    layer |= {"w": byte_weights(18, 30), "c": integers(-999, 999, 18, dtype=np.int32).array(), "coarse": 2.0}
    text = f"{MS}QGemm<transB=1, alpha=0.5>(x, s, z, w, ws, wz, c"
    yield Case(f"y = {text}) y1 = {text}, coarse, u)", x=rows, steps=1, **layer, **scales)
    yield Case(f"y = {MS}QuantizeLinear(x, s, z) y1 = {MS}DequantizeLinear(y, t, u)", x=IMAGE, **scales)
    image = anything("B", 5, "H", "W", dtype=np.uint8)
    for text in (
        "QLinearAdd(x, s, z, v, t, u, t, z)",
        "QLinearMul(x, s, z, v, t, u, t)",
        "QLinearConcat<axis=3>(t, u, x, s, z, x, t, u)",
        "QLinearSigmoid(x, s, z, fine, u)",
        "QLinearLeakyRelu<alpha=0.1>(x, s, z, t, u)",
        "QLinearSoftmax<opset=13, axis=1>(x, s, z, fine, u)",
        "QLinearAveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x, s, z, t, u)",
        "QLinearGlobalAveragePool(x, s, z, fine, u)",
        "QLinearGlobalAveragePool<channels_last=1>(x, s, z, fine, u)",
    ):
        yield Case(f"y = {MS}{text}", x=image, v=anything("W", dtype=np.uint8), fine=0.0043, steps=1, **scales)
    ids = integers(-50, 49, "B", "N")
    for bits, width, zeros in ((4, 48, ", zeros"), (2, 40, ""), (8, 40, ", zeros")):
        table, zero_points = (byte_weights(50, -(-n * bits // 8), dtype=np.uint8) for n in (width, 3))
        text = f"y = {MS}GatherBlockQuantized<bits={bits}, block_size=16>(table, ids, s{zeros})"
        yield Case(text, ids=ids, table=table, s=weights(50, 3), zeros=zero_points)


def _einsum():
    shapes = {"i": "N", "j": "M", "k": "W", "b": "B", "h": 3}
    for equation in (
        "ij->ji",
        "ij->i",
        "ii->i",
        "ii",
        "bii->b",
        "ij,jk",
        "i,j->ji",
        "i,i",
        "bhij,bhkj->bhik",
        "bij,hjk->kb",
        "ij,jk,kb->bi",
        "ij,ij->ij",
    ):
        operands = {
            f"x{n}": normal(*map(shapes.get, term)) for n, term in enumerate(equation.split("->")[0].split(","))
        }
        yield Case(f'y = Einsum<equation="{equation}">({", ".join(operands)})', tolerance=20, **operands)
    text = 'y = Einsum<equation="...ij, ...jk">(a, b) y1 = Einsum<equation="...ij->j">(a)'
    yield Case(text, a=integers(-9, 9, "B", 1, "N", "M"), b=integers(-9, 9, 3, "M", 2))


def _integers():
    for dtype in (np.int32, np.uint64):
        yield Case("y = MatMul(a, b)", a=anything("B", "N", "M", dtype=dtype), b=anything("M", 5, dtype=dtype))
    text = 'y = BitShift<direction="LEFT">(a, b) y1 = BitShift<direction="RIGHT">(a, b)'
    for dtype, least in ((np.int8, -3), (np.uint16, 0), (np.int64, -3)):
        yield Case(text, a=anything("N", 1, dtype=dtype), b=integers(least, 70, "M", dtype=dtype), opset=NEWEST_OPSET)
    bases = integers(-4, 4, "N", 1, dtype=np.int32)
    yield Case("y = Pow(a, b) y1 = Pow(a, c) y2 = Pow(a, zero)", a=bases, b=integers(-3, 40, "M"), c=13, zero=0)
    yield Case("y = Pow(a, b)", a=integers(1, 9, "N"), b=fed(np.float32(2.5)))
    yield Case(each("ReduceMax ReduceMin", "a, axes"), a=anything("N", "H-8", dtype=bool), axes=[1])


def _others():
    yield Case("y = Hardmax<axis=1>(a) y1 = Hardmax(a)", a=IMAGE)
    yield Case("y = Hardmax<axis=1>(a)", a=IMAGE, opset=11)
    text = "y = OneHot(i, depth, v) y1 = OneHot<axis=1>(i, real, v)"
    yield Case(text, i=integers(-9, 9, "B", "N"), depth=7, real=5.0, v=normal(2))
    yield Case("y = ReverseSequence(a, n)", a=normal("N", "B", 3), n=integers(0, "N", "B"))
    yield Case("y = LRN<size=3, alpha=0.5>(a) y1 = LRN<size=8, beta=0.6, alpha=2.0>(a)", a=IMAGE)
    yield Case("y = LpPool<kernel_shape=[2, 3], p=3, pads=[1, 1, 0, 1]>(a) y1 = GlobalLpPool(a)", a=IMAGE)
    yield Case("y = MeanVarianceNormalization(a) y1 = MeanVarianceNormalization<axes=[1]>(a)", a=IMAGE)
    yield Case("y = EyeLike<k=1>(a) y1 = EyeLike<dtype=6, k=-2>(a)", a=normal("N", "M"))
    yield Case("r = Range(start, stop, step) y = Add(a, r)", a=normal(1), start=0.5, stop=2000.0, step=0.1)
    for shape, padding in (([20, 21], "NOTSET"), ([15, 28], "SAME_UPPER")):
        text = f'y = ConvTranspose<strides=[2, 2], output_shape={shape}, auto_pad="{padding}">(a, w)'
        yield Case(text, a=normal("B", 5, 9, 13), w=weights(5, 4, 3, 3))
    rows = normal("N", 3)
    yield Case(f"y = {ML}Scaler<offset=[1.0, 2.0, 3.0], scale=[0.5]>(a)", a=rows)
    yield Case(" ".join(f'y{i} = {ML}Normalizer<norm="{n}">(a)' for i, n in enumerate(("MAX", "L1", "L2"))), a=rows)
    for transform in ("NONE", "LOGISTIC", "SOFTMAX"):
        attributes = f'coefficients={weights(6).tolist()}, intercepts=[0.5, 1.0], post_transform="{transform}"'
        yield Case(f"y = {ML}LinearRegressor<targets=2, {attributes}>(a)", a=rows)
        yield Case(f"y, y1 = {ML}LinearClassifier<classlabels_ints=[7, -3], {attributes}>(a)", a=rows)
    margin = "classlabels_ints=[0, 1], coefficients=[1.0, -2.0, 0.5], intercepts=[0.25]"
    yield Case(
        f'y, y1 = {ML}LinearClassifier<{margin}, post_transform="LOGISTIC">(a)', a=normal("N", 3, dtype=np.float64)
    )
    yield Case(f"y, y1 = {ML}LinearClassifier<{margin}>(a)", a=normal(3))
    text = f"y = {ML}ArrayFeatureExtractor(a, i) y1 = {ML}ArrayFeatureExtractor(classes, i)"
    yield Case(text, a=normal("B", "N", 3), i=integers(0, 2, "M", 2), classes=[5, 6, 9])


def _updates():
    text = "y = CumSum(a, axis) y1 = CumSum<exclusive=1, reverse=1>(a, axis)"
    yield Case(text, a=normal("B", 21, "M"), axis=1, tolerance=4)
    yield Case(text, a=integers(0, 1, "B", 77), axis=-1)
    for reduction in ("none", "add", "max"):
        operands = {"a": normal("N", 6), "i": integers(-6, 5, "N", 1 if reduction == "none" else 4)}
        text = f'y = ScatterElements<axis=1, reduction="{reduction}">(a, i, u)'
        yield Case(text, u=normal(*operands["i"].dims), **operands)
    text = 'y = ScatterND<reduction="mul">(a, i, u)'
    yield Case(text, a=normal("H", "W", "M"), i=integers(-2, 1, 2, 3, 2), u=normal(2, 3, "M"))
    for mode, starts in (("linear", integers(0, "M", "B")), ("circular", integers(-500, 500, "B"))):
        text = f'y = TensorScatter<mode="{mode}">(a, u, i)'
        yield Case(text, opset=24, a=normal("B", 2, "N+M", 9), u=normal("B", 2, "N", 9), i=starts)


def _sampling():
    for attributes in (
        'mode="cubic"',
        'mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1, coordinate_transformation_mode="asymmetric"',
        'mode="cubic", antialias=1',
        'mode="linear", antialias=1',
    ):
        scales = np.float32([1, 1, 0.375, 1.5])
        yield Case(f'y = Resize<{attributes}>(a, "", scales)', a=IMAGE, scales=scales, tolerance=3)
    fixed = normal("B", 2, 9, 13)
    yield Case('y = Resize<mode="linear">(a, "", scales)', a=fixed, scales=np.float32([1, 1, 0.6, 1.7]), tolerance=3)
    for attributes in ('keep_aspect_ratio_policy="not_larger"', 'mode="linear", antialias=1'):
        yield Case(f'y = Resize<axes=[2, 3], {attributes}>(a, "", "", shape)', a=fixed, shape=[7, 8], tolerance=3)
    modes = itertools.product(("linear", "nearest", "cubic"), ("zeros", "border", "reflection"))
    for number, (mode, padding) in enumerate(modes):
        text = f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={number % 2}>(a, grid)'
        yield Case(text, a=IMAGE, grid=normal("B", 3, "M", 2), tolerance=3)
    yield Case("y = GridSample(a, grid)", a=normal("B", 2, 3, "H", "W"), grid=normal("B", 2, 3, "M", 3), tolerance=3)
    yield Case("y = GridSample(a, grid)", a=normal("B", 19, "H", "W"), grid=normal("B", 9, "M", 2), tolerance=3)
    wild = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 0]).reshape(1, 1, 3, 2)
    yield Case('y = GridSample<padding_mode="border">(a, grid)', a=normal(1, 2, 4, 5), grid=fed(wild))


OPERATOR_CASES = [
    *_fused(),
    *_hybrid(),
    *_quantized(),
    *_einsum(),
    *_integers(),
    *_others(),
    *_updates(),
    *_sampling(),
]
