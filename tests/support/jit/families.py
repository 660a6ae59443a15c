"""Cases for each family of generated kernels."""

import json

import numpy as np
from onnx import helper
from support.jit.cases import BF16, SIZES, Case, Input, anything, byte_weights, fed, integers, normal, uniform, weights

FLOATS = (np.float32, np.float64, np.float16, BF16)
INTEGERS = (np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64)
EDGES = np.float32([0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-40, 3e38, -3e38, np.inf, -np.inf, np.nan, 7, 1e-3])


def each(operators, arguments="a", attributes=""):
    """One output for each operator."""
    return " ".join(f"y{i} = {op}{attributes}({arguments})" for i, op in enumerate(operators.split()))


def exact_in_int8(*dims):
    """Each run of 32 is whole numbers times its own power of two, and each half of it reaches 127."""

    def make(generator, shape, **_):
        runs = generator.integers(-127, 128, (*shape[:-1], -(-shape[-1] // 32), 32))
        runs[..., 3::16] = generator.choice([-127, 127], runs[..., 3::16].shape)
        scaled = runs * 2.0 ** generator.integers(-8, -4, (*runs.shape[:-1], 1))
        return scaled.reshape(*shape[:-1], 32 * runs.shape[-2])[..., : shape[-1]]

    return Input(dims, np.dtype(np.float32), make)


def few_bits(bits, block, depth, columns, *, zeros=False, int8=False, scale_type=np.float32):
    blocks = -(-depth // block)
    operands = {
        "w": byte_weights(columns, blocks, block * bits // 8, dtype=np.uint8),
        "s": weights(columns * blocks, dtype=scale_type).astype(np.float32),
        **({"z": byte_weights(columns, -(-blocks * bits // 8), dtype=np.uint8)} if zeros else {}),
    }
    settings = f"K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={4 * int8}"
    text = f"p = com.microsoft.MatMulNBits<{settings}>(x, {', '.join(operands)}) y = Neg(p)"
    x = (exact_in_int8 if int8 else normal)("N", depth)
    return Case(text, kernel=f"matmul.{bits}bit" + ".int8" * int8, tolerance=3, x=x, **operands)


def coded_bits(quant_type, depth, columns):
    operands = {"w": byte_weights(columns * depth // 2, dtype=np.uint8), "s": weights(columns * depth // 64)}
    call = f"com.microsoft.MatMulBnb4<K={depth}, N={columns}, quant_type={quant_type}, block_size=64>"
    return Case(f"p = {call}(x, w, s) y = Neg(p)", kernel="matmul.4bit", tolerance=3, x=normal("N", depth), **operands)


def recurrent(op, hidden, direction="forward", *, layout=0, complete=False, more="", kernel=None):
    gates, sides = {"LSTM": 4, "GRU": 3, "RNN": 1}[op], 1 + (direction == "bidirectional")
    state = normal(*(("M", sides) if layout else (sides, "M")), hidden)
    operands = {"w": weights(sides, gates * hidden, 5), "r": weights(sides, gates * hidden, hidden, scale=hidden**-0.5)}
    if complete:
        operands |= {"b": weights(sides, 2 * gates * hidden), "n": integers(0, "H", "M", dtype=np.int32), "h": state}
        operands |= {"c": state} if op == "LSTM" else {}
    settings = f'hidden_size={hidden}, direction="{direction}", layout={layout}{more}'
    outputs = "y, y1, y2" if op == "LSTM" else "y, y1"
    x = normal(*(("M", "H") if layout else ("H", "M")), 5)
    text = f"{outputs} = {op}<{settings}>(x, {', '.join(operands)})"
    return Case(text, opset=22, kernel=kernel or op.lower(), tolerance=3, x=x, **operands)


def _elementwise():
    for dtype in FLOATS:
        a, b = normal("B", "N", dtype=dtype), normal("N", dtype=dtype)
        yield Case(each("Add Div Min Less", "a, b"), a=a, b=b)
        yield Case("t = Tanh(a) u = Mul(t, b) v = Abs(u) w = Sqrt(v) y = Exp(w)", a=a, b=b, tolerance=2)
    for dtype in INTEGERS:
        a, b = anything("B", "N", dtype=dtype), anything("N", dtype=dtype)
        yield Case(each("Mul Div Mod Max GreaterOrEqual BitwiseXor", "a, b"), a=a, b=b)
    for dtype in (*FLOATS, *INTEGERS, bool):
        targets = (helper.np_dtype_to_tensor_dtype(np.dtype(to)) for to in (np.float32, BF16, np.int8, np.uint64, bool))
        text = " ".join(f"y{to} = Cast<to={to}>(a)" for to in targets)
        yield Case(text, a=uniform(0, 1.2 if dtype is bool else 120, "N", dtype=dtype))
    yield Case(each("Add Sub Mul Div Min Max Equal LessOrEqual Pow", "a, b"), a=fed(EDGES[:, None]), b=fed(EDGES))
    yield Case(each("Floor Ceil Round Sign Neg Reciprocal Sqrt IsNaN IsInf Relu"), a=fed(EDGES))
    yield Case(each("Sigmoid HardSigmoid LeakyRelu Elu Selu Celu Softplus ThresholdedRelu Shrink"), a=fed(EDGES))
    yield Case(each("Gelu Mish HardSwish Softsign Tan Asinh Atan Cosh"), a=normal("N", scale=3))
    least = np.iinfo(np.int32).min
    yield Case(each("Div Mod", "a, b"), a=fed(np.int32([[least], [-7], [7]])), b=fed(np.int32([-1, 0, 2, -2])))
    yield Case(each("And Or Xor", "a, b"), a=anything("B", "N", dtype=bool), b=anything("N", dtype=bool))
    yield Case("y = Where(c, a, b)", c=anything("N", 1, dtype=bool), a=normal("N", "M"), b=normal("M"))
    yield Case("y = Add(a, b)", a=normal("N", 2050), b=normal("N", 1))
    yield Case("y = Add(a, b)", a=normal("N-1", 5), b=normal(5))


def _reductions():
    for axes in ([-1], [0], [1], [0, 2], [0, 1, 2]):
        yield Case(each("ReduceSum ReduceMax", "a, axes"), a=normal("B", "N", "M"), axes=axes, tolerance=10)
    for dtype in (np.float16, np.float64, np.int32, np.int64):
        yield Case(each("ReduceSum ReduceMin", "a, axes"), a=uniform(-9, 9, "N", "M", dtype=dtype), axes=[1])
    yield Case(each("ReduceMax ReduceMin", "a, axes"), a=anything("N", "M", dtype=np.uint8), axes=[0])
    yield Case(each("ReduceProd ReduceL2 ReduceLogSumExp ReduceMean", "a, axes"), a=uniform(0.5, 2, "M", "N"), axes=[0])
    yield Case(each("ReduceSum ReduceMax ReduceProd", "a, axes"), a=normal("B", "H-8"), axes=[1])
    yield Case(each("ReduceMax ReduceSum", "a, axes"), a=fed(np.add.outer(EDGES, np.float32([0, 1, 2]))), axes=[1])
    for axis in (0, 1):
        yield Case(each("Softmax LogSoftmax", "a", f"<axis={axis}>"), a=normal("N", "M", scale=4))
        text = f"y = ArgMax<axis={axis}>(a) y1 = ArgMin<axis={axis}, select_last_index=1>(a)"
        yield Case(text, a=integers(0, 5, "N", "M", dtype=np.int32))
    yield Case("y = Softmax(a)", a=fed(np.float32([[0, -np.inf, 1], [-np.inf] * 3, [np.nan, 0, 1], [np.inf, 0, 1]])))
    for dtype in (np.float32, np.float16):
        a, scale = normal("B", "N", 77, dtype=dtype), weights(77, dtype=dtype)
        yield Case("y, y1, y2 = LayerNormalization(a, s, s)", a=a, s=scale, tolerance=3)
        yield Case("t = Add(a, s) y = RMSNormalization(t, s)", a=a, s=scale, tolerance=2)
    image, scale = normal("B", 6, "H", "W"), uniform(1, 2, 6).array()
    yield Case("y = InstanceNormalization(a, s, s) y1 = GroupNormalization<num_groups=2>(a, s, s)", a=image, s=scale)
    turned = {"a": uniform(99, 101, "B", "H", "W", 30), "s": uniform(1, 2, 30).array(), "g": np.float32([1, 2, 3])}
    for norm in (
        "y = GroupNormalization<num_groups=3>(t, s, s)",
        "r = Reshape(t, by) n = InstanceNormalization(r, g, g) back = Shape(t) u = Reshape(n, back) y = Relu(u)",
    ):
        yield Case(f"t = Transpose<perm=[0, 3, 1, 2]>(a) {norm}", by=[0, 3, -1], tolerance=30, **turned)
    yield Case("y = BatchNormalization(a, s, s, s, s) y1 = GlobalAveragePool(a)", a=image, s=scale)


def _movement():
    for dtype in (np.float32, np.uint8, np.float16, np.int64):
        yield Case("y = Transpose(a)", a=anything("N", "M", dtype=dtype))
        yield Case("y = Gather(a, i)", a=anything("N", 21, dtype=dtype), i=integers("-N", "N-1", "B", "M"))
        yield Case("y = Gather<axis=1>(a, i)", a=anything("B", "N", dtype=dtype), i=integers("-N", "N-1", "M"))
    image = normal("B", 20, "H", "W")
    for perm in ([0, 2, 3, 1], [0, 2, 1, 3], [3, 0, 2, 1]):
        yield Case(f"t = Transpose<perm={perm}>(a) y = Relu(t)", a=image)
    yield Case("y = GatherElements<axis=1>(a, i)", a=normal("N", "M"), i=integers("-M", "M-1", "N", 5, dtype=np.int32))
    yield Case("y = GatherND<batch_dims=1>(a, i)", a=image, i=integers(-7, 6, "B", "N", 2))
    yield Case("y = Slice(a, s, e, axes, by)", a=image, s=[-1, 1], e=[-99, 6], axes=[3, 2], by=[-2, 3])
    for step, dtype in (-1, np.float32), (2, np.float32), (3, np.uint8), (4, np.float64):
        ends = {"s": [-1 if step < 0 else step - 1], "e": [999 * step], "axes": [1], "by": [step]}
        yield Case("y = Slice(a, s, e, axes, by)", a=anything("B", f"{abs(step)}*N", dtype=dtype), **ends)
    text = "t = Gather(a, i) y = Transpose<perm=[0, 2, 1]>(t)"
    yield Case(text, a=normal(11, 21), i=integers(-11, 10, "B", "N"))
    yield Case("t = Neg(b) y = Concat<axis=1>(a, t, a)", a=normal("N", 3), b=normal("N", "M"))
    yield Case("p, q = Split<axis=-1, num_outputs=2>(a) t = Concat<axis=-1>(q, p) y = Mul(t, a)", a=normal("N", 26))
    yield Case("y = Tile(a, r) y1 = Trilu(a)", a=normal("H", "W"), r=[2, 3])
    yield Case('y = DepthToSpace<blocksize=2>(a) y1 = DepthToSpace<blocksize=2, mode="CRD">(a)', a=image)
    for mode in ("constant", "edge", "reflect", "wrap"):
        yield Case(f'y = Pad<mode="{mode}">(a, pads, fill)', a=image, pads=[0, 0, 1, 3, 0, 0, 2, 5], fill=1.5)
        text = f't = Neg(a) p = Pad<mode="{mode}">(t, pads, fill) y = Abs(p)'
        yield Case(text, a=normal("B", 3, 50, 61), pads=[0, 1, 0, 3, 0, 0, 2, 5], fill=normal())
    yield Case("y = Pad(a, pads)", a=normal("B", 3, 50, 61), pads=[0, 0, -1, 3, 0, 0, 2, -5])
    text = "g = GatherElements<axis=2>(a, i) t = Add(g, a) y = Softmax(t)"
    yield Case(text, a=normal("B", "N", "M"), i=integers("-M", "M-1", "B", "N", "M"))
    for mode, mapping in (("nearest", "asymmetric"), ("linear", "half_pixel"), ("linear", "align_corners")):
        attributes = f'mode="{mode}", coordinate_transformation_mode="{mapping}", nearest_mode="floor"'
        text = f'y = Resize<{attributes}>(a, "", scales) y1 = Resize<{attributes}, axes=[2, 3]>(a, "", "", shape)'
        yield Case(text, a=image, scales=np.float32([1, 1, 2, 2]), shape=[5, 11], tolerance=3)


def _products():
    def product(a, b, text="y = MatMul(a, b)", **others):
        return Case(text, a=a, b=b, tolerance=4, **others)

    for depth, columns in ((1, 1), (8, 1), (5, 17), (64, 48), (33, 131), (2500, 70)):
        yield product(normal("N", depth), weights(depth, columns))
    for rows in (1, 3, 197):
        yield product(normal(rows, 300), weights(300, 250))
    for exact_in in (BF16, np.float16):
        yield product(normal("N", 301), weights(301, 147, dtype=exact_in).astype(np.float32))
        yield product(normal(1, 512), weights(512, 130, dtype=exact_in).astype(np.float32))
    for dtype in FLOATS[1:]:
        yield product(normal("N", 45, dtype=dtype), weights(45, 35, dtype=dtype))
        yield product(normal("N", "M", dtype=dtype), normal("M", "W", dtype=dtype))
    yield product(normal("B", 1, "N", "M"), normal(3, "M", "W"))
    yield product(normal("M"), normal("B", "M", "N"))
    yield product(normal("N", "M"), normal("M"))
    yield product(normal("M", 2100), normal(2100, "W"))
    yield product(normal("N-1", "H-8"), normal("H-8", "W"))
    yield product(normal("B", "N", 9), weights(2, 1, 9, 20))
    yield product(weights(21, 9), normal("B", 9, "N"))
    yield product(normal("M", "N"), normal("W", "M"), "y = Gemm<transA=1, transB=1, alpha=0.5>(a, b)")
    yield product(normal("N", 40), weights(50, 40), "t = Gemm<transB=1>(a, b, c) y = Gelu(t)", c=weights(50))
    text = "t = MatMul(a, b) y = Add(t, c) u = Reshape(y, shape) y1 = Transpose<perm=[0, 2, 1, 3]>(u)"
    yield product(normal("B", "N", 24), weights(24, 96), text, c=normal("B", "N", 96), shape=[0, 0, 3, 32])
    text = "g = MatMul(a, b) s = Sigmoid(g) u = MatMul(a, c) y = Mul(s, u)"
    yield product(normal("B", "N", 300), weights(300, 210), text, c=weights(300, 210) + 0.1)
    yield product(normal("B", "N", 1024), weights(1024, 7))
    yield product(normal("N", 1536), weights(1536, 200))


def _convolutions():
    def conv(x, w, attributes="", op="Conv", dtype=np.float32, kernel=None):
        filters = w[0] if op == "Conv" else w[1]
        text = f"t = {op}{attributes}(x, w, bias) y = LeakyRelu<alpha=0.5>(t)"
        operands = {"w": weights(*w, dtype=dtype), "bias": weights(filters, dtype=dtype)}
        return Case(
            text, x=normal(*x, dtype=dtype), kernel=kernel, tolerance=10 if dtype == np.float32 else 2, **operands
        )

    same = "<pads=[1, 1, 1, 1]>"
    yield conv(("B", 3, "H", "W"), (17, 3, 7, 7), "<pads=[3, 3, 3, 3], strides=[2, 2]>")
    yield conv(("B", 1, "H", "W"), (1, 1, 3, 3), same)
    yield conv(("B", 19, "H", "W"), (33, 19, 1, 1))
    yield conv(("B", 19, "H", "W"), (33, 19, 1, 1), "<strides=[2, 2]>")
    yield conv(("B", 19, "H", "W"), (21, 19, 3, 2), "<pads=[2, 0, 1, 3], dilations=[2, 3]>")
    yield conv(("B", 12, "H", "W"), (20, 12, 3, 3), '<auto_pad="SAME_LOWER", strides=[2, 3]>')
    yield conv(("B", 64, "H", "W"), (64, 64, 3, 3), same)
    yield conv((1, 67, "H+20", "W+20"), (83, 67, 3, 3), "<pads=[0, 1, 2, 0]>")
    yield conv((1, 256, 7, 7), (256, 256, 3, 3), same)
    yield conv(("B", 30, "H", "W"), (21, 10, 3, 3), "<group=3, pads=[1, 1, 1, 1]>")
    yield conv(("B", 5, "H", "W"), (15, 1, 3, 3), "<group=5>")
    for stride in (1, 2):
        yield conv(("B", 37, "H", "W"), (37, 1, 3, 3), f"<group=37, pads=[1, 1, 1, 1], strides=[{stride}, {stride}]>")
    yield conv(("B", 20, "N"), (20, 1, 5), "<group=20, pads=[6, 6], dilations=[3]>")
    for size, dilation in ((3, 1), (5, 2), (7, 3), (11, 1)):
        pad = size // 2 * dilation
        yield conv(("B", 64, "3*N"), (64, 64, size), f"<pads=[{pad}, {pad}], dilations=[{dilation}]>")
    yield conv(("B", 10, 4, "H", "W"), (7, 10, 2, 3, 3), "<pads=[1, 0, 1, 0, 1, 1], strides=[1, 2, 1]>")
    volume = "<pads=[2, 1, 1, 1, 1, 1], dilations=[2, 1, 1]>"
    yield conv((1, 49, "B+3", 20, 23), (50, 49, 3, 3, 3), volume, kernel="winograd.1x")
    for dtype in (np.float16, np.float64):
        yield conv(("B", 10, "H", "W"), (9, 10, 3, 3), same, dtype=dtype)
    yield conv(("B", 11, "N"), (11, 9, 16), "<strides=[8], pads=[4, 4]>", "ConvTranspose")
    yield conv(("B", 11, "H", "W"), (11, 5, 3, 3), "<strides=[2, 2], output_padding=[1, 0]>", "ConvTranspose")
    yield conv(("B", 4, "H", "W"), (4, 18, 3, 2), "<dilations=[2, 1], pads=[1, 0, 0, 1]>", "ConvTranspose")
    image = normal("B", 12, "H", "W")
    for text, w in (
        (f"y = Conv{same}(x, w)", normal(7, 12, 3, 3)),
        ("y = Conv<group=12>(x, w)", normal(12, 1, 2, 3)),
        ("y = Conv<group=2>(x, w)", normal(6, 6, 2, 3)),
        ("y = ConvTranspose<group=3, strides=[2, 3]>(x, w)", normal(12, 2, 3, 4)),
    ):
        yield Case(text, x=image, w=w, tolerance=4)
    text = "t = Conv(x, e) u = Relu(t) v = Conv<group=72, pads=[1, 1, 1, 1]>(u, d) w = Conv(v, p) y = Add(w, x)"
    yield Case(text, x=image, e=weights(72, 12, 1, 1), d=weights(72, 1, 3, 3), p=weights(12, 72, 1, 1), tolerance=4)
    yield conv(("B", 48, "H", "W"), (3, 48, 3, 3), same)
    yield conv(("B", 96, "N"), (2, 48, 7), "<group=2, pads=[0, 6]>", kernel="convolution.narrow")
    yield conv(("B", 22, "H", "W"), (22, 2, 3, 3), "<group=11, pads=[1, 1, 1, 1]>", kernel="grouped")
    yield conv(("B", 20, "H", "W"), (20, 4, 2, 5), "<group=5, strides=[1, 2], pads=[0, 2, 1, 1]>")
    yield conv(("B", 24, "N"), (24, 8, 3), "<group=3, dilations=[2], pads=[2, 2]>")
    yield conv(("B", 2, "H", "W"), (5, 2, 2, 3), "<dilations=[1, 2], strides=[1, 3]>")
    text = "t = Transpose<perm=[0, 3, 1, 2]>(x) y = Conv<pads=[0, 2, 1, 1], strides=[1, 2]>(t, w)"
    yield Case(text, x=normal("B", "H", "W", 3), w=weights(18, 3, 3, 4), tolerance=4)
    yield from _weights_that_are_not_finite()


def _weights_that_are_not_finite():
    """They meet a convolution's padding, and a transposed convolution has none."""
    for operator, shape, constant in (
        ("ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1]>", (4, 3, 4, 4), True),
        ("ConvTranspose<strides=[3, 2], pads=[4, 0, 0, 1], output_padding=[2, 1], group=2>", (4, 3, 2, 3), False),
        ("ConvTranspose<dilations=[2, 3], pads=[0, 1, 2, 0], group=4>", (4, 1, 3, 2), False),
        ("Conv<pads=[1, 1, 1, 1]>", (5, 4, 3, 3), True),
        ("Conv<pads=[2, 1, 0, 1], dilations=[2, 1], group=4>", (4, 1, 3, 3), False),
    ):
        w = weights(*shape)
        w.flat[[0, -1]] = np.inf, np.nan
        yield Case(f"y = {operator}(x, w)", x=normal("B", 4, "H", "W"), w=w if constant else fed(w), tolerance=4)


def _pooling():
    for geometry in (
        "kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]",
        "kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1",
        "kernel_shape=[3, 2], dilations=[2, 3], pads=[1, 0, 2, 1]",
    ):
        yield Case(each("MaxPool AveragePool", "a", f"<{geometry}>"), a=normal("B", 21, "H", "W"))
    yield Case("y = AveragePool<kernel_shape=[3], pads=[1, 2], count_include_pad=1>(a)", a=normal("B", 1, "N"))
    yield Case(each("MaxPool AveragePool", "a", f"<{geometry}>"), a=normal("B", 2, "H", "W"))
    yield Case('y = MaxPool<kernel_shape=[9, 4], auto_pad="SAME_UPPER">(a)', a=anything(2, 1, "H", "W", dtype=np.int8))
    yield Case("y = MaxPool<kernel_shape=[2, 2, 2]>(a)", a=normal(1, 3, 3, "H", "W", dtype=np.float16))
    yield Case("y = MaxPool<kernel_shape=[3], pads=[1, 1]>(a)", a=anything("B", 70, "N", dtype=np.int8))


def _attention():
    def attention(q, k, v, mask=None, *, guarded=False, sizes=SIZES):
        masking = "Identity(s)" if mask is None else "Where(mask, s, hidden)" if mask.dtype == bool else "Add(s, mask)"
        guard = "bad = IsNaN(p) w = Where(bad, zero, p)" if guarded else "w = Identity(p)"
        text = f"""turned = Transpose<perm={[*range(len(k) - 2), len(k) - 1, len(k) - 2]}>(k) r = MatMul(q, turned)
            s = Mul(r, scale) m = {masking} p = Softmax(m) {guard} y = MatMul(w, v)"""
        operands = {"q": normal(*q), "k": normal(*k), "v": normal(*v)} | ({} if mask is None else {"mask": mask})
        return Case(text, kernel="attention", sizes=sizes, tolerance=4, scale=0.3, zero=0.0, hidden=-np.inf, **operands)

    yield attention(("B", 3, "N", 32), ("B", 3, "M", 32), ("B", 3, "M", 32))
    yield attention(("B", "N", 7), ("B", "M", 7), ("B", "M", 21), normal("B", 1, "M"))
    yield attention((2, "N", 64), (2, "9*M", 64), (2, "9*M", 64), normal("N", "9*M"))
    for queries in (1, 2, 3):
        yield attention(("B", 2, queries, 40), ("B", 2, "M", 40), ("B", 2, "M", 40), normal("B", 1, queries, "M"))
    yield attention(("B", 2, 3, "N", 16), ("B", 2, 1, "M", 16), ("B", 2, 1, "M", 16))
    for guarded in (False, True):
        for mask in (anything("B", "N", 1, dtype=bool), anything("N", "M", dtype=bool)):
            yield attention(("B", "N", 16), ("B", "M", 16), ("B", "M", 16), mask, guarded=guarded)
    lowest = np.where(np.tri(5, 9, -2), 0, np.finfo(np.float32).min).astype(np.float32)
    yield attention((2, 5, 16), (2, 9, 16), (2, 9, 16), fed(lowest))
    # 41 times the reciprocal of 41 is less than 1.
    text = """t = Transpose<perm=[0, 2, 1]>(k) r = MatMul(q, t) s = Div(r, n) d = Div(far, n) b = Floor(d) m = Sub(s, b)
        p = Softmax(m) y = MatMul(p, k)"""
    operands = {"q": normal(1, 20, 16), "k": normal(1, 50, 16), "far": fed(np.arange(1000, dtype="f").reshape(20, 50))}
    yield Case(text, kernel="attention", tolerance=4, n=41.0, **operands)


def _bytes():
    for left, right in ((np.uint8, np.int8), (np.int8, np.int8), (np.uint8, np.uint8)):
        zeros = {"az": left(3), "bz": byte_weights(35, dtype=right)}
        yield Case(
            "y = MatMulInteger(a, b, az, bz)",
            a=anything("N", 67, dtype=left),
            b=byte_weights(67, 35, dtype=right),
            **zeros,
        )
        x, w = anything("B", 13, "H", "W", dtype=left), byte_weights(35, 13, 3, 3, dtype=right)
        yield Case("y = ConvInteger<pads=[1, 1, 1, 1]>(x, w, az, bz)", x=x, w=w, **zeros)
    extremes = np.full((2100, 17), -128, np.int8)
    yield Case("y = MatMulInteger(a, b)", a=integers(255, 255, "M", 2100, dtype=np.uint8), b=extremes)
    # Neighbours on either side of what saturates 16 bits, then weights of which none and only a few do.
    edges = np.int8([[64, 64, -64, -64, -128, -128, 127, 127, 127], [64, 65, -64, -65, 0, -1, 1, 2, -128]])
    yield Case("y = MatMulInteger(a, b)", a=integers(254, 255, "M", 6, dtype=np.uint8), b=np.tile(edges, (3, 1)))
    for spread in (10, 30):
        bell = weights(1040, 70, scale=spread).clip(-127, 127).astype(np.int8)
        yield Case("y = MatMulInteger(a, b)", a=integers(200, 255, "M", 1040, dtype=np.uint8), b=bell)
    yield Case("y = MatMulInteger(a, b)", a=anything(1, 3, dtype=np.uint8), b=byte_weights(3, 1))
    text = "q, s, z = DynamicQuantizeLinear(a) t = MatMulInteger(q, b, z) u = Cast<to=1>(t) y = Mul(u, s)"
    yield Case(text, a=normal("B", "N", 50), b=byte_weights(50, 70))
    for channels, w, attributes in (
        (3, (18, 3, 3, 3), "pads=[1, 1, 1, 1], strides=[2, 2]"),
        (21, (18, 21, 1, 1), "group=1"),
        (18, (18, 1, 3, 3), "group=18, pads=[1, 1, 1, 1]"),
        (20, (18, 10, 3, 3), "group=2, pads=[0, 1, 2, 1]"),
    ):
        operands = {"x": anything("B", channels, "H", "W", dtype=np.uint8), "w": byte_weights(*w), "wz": np.int8(0)}
        operands |= {"xs": 0.03, "z": np.uint8(119), "ws": uniform(0.001, 0.002, 18).array(), "s": 0.037}
        bias = integers(-999, 999, 18, dtype=np.int32).array()
        yield Case(f"y = QLinearConv<{attributes}>(x, xs, z, w, ws, wz, s, z, bias)", bias=bias, steps=1, **operands)
    text = "q = QuantizeLinear(a, s, z) d = DequantizeLinear(q, s, z) w = DequantizeLinear(b, s) y = MatMul(d, w)"
    yield Case(text, a=normal("N", 33), b=byte_weights(33, 20), s=0.02, z=np.int8(-5), tolerance=4)


def _low_bits():
    yield few_bits(4, 32, 1120, 70, int8=True, scale_type=BF16)
    yield few_bits(4, 16, 48, 129, zeros=True, int8=True)
    yield few_bits(4, 128, 256, 300, zeros=True, int8=True, scale_type=np.float16)
    yield few_bits(8, 64, 192, 37, int8=True)
    yield few_bits(8, 16, 80, 64, zeros=True, int8=True)
    yield few_bits(2, 32, 96, 5, int8=True)
    yield few_bits(4, 256, 300, 20, zeros=True, int8=True)
    yield few_bits(4, 32, 50, 20)


def experts(bits=0, block=0, *, count=5, hidden=64, inner=48, zeros=False, bias=False, up=False, shares=False, **more):
    """A MoE, or with `bits` a QMoE."""
    settings = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1} | more
    is_fused = not up and settings["activation_type"] in ("swiglu", "geglu")
    sizes = [(inner * (1 + is_fused), hidden), (hidden, inner), *[(inner, hidden)] * up]
    operands = {"x": normal("N", hidden), "logits": normal("N", count)}
    for layer, (columns, depth) in enumerate(sizes):
        blocks = [depth // block] if block else []
        if bits:
            operands[f"w{layer}"] = anything(count, columns, depth * bits // 8, dtype=np.uint8).array(f"w{layer}")
            operands[f"s{layer}"] = weights(count, columns, *blocks, scale=0.5 / 2**bits)
        else:
            operands[f"w{layer}"] = normal(count, columns, depth, scale=0.1).array(f"w{layer}")
        if bias:
            operands[f"b{layer}"] = weights(count, columns)
        if zeros:
            operands[f"z{layer}"] = byte_weights(count, columns, -(-blocks[0] * bits // 8), dtype=np.uint8)
    if shares:
        operands["shares"] = uniform(0, 1, "N", count)
    slots = "w0 s0 b0 w1 s1 b1 w2 s2 b2 z0 z1 z2 shares" if bits else "w0 b0 w1 b1 w2 b2"
    inputs = ", ".join(name if name in operands else '""' for name in slots.split())
    settings |= {"expert_weight_bits": bits, "block_size": block} if bits else {}
    attributes = ", ".join(f"{name}={json.dumps(value)}" for name, value in settings.items())
    text = f"y = com.microsoft.{'QMoE' if bits else 'MoE'}<{attributes}>(x, logits, {inputs})"
    return Case(text, tolerance=3, **operands)


def _experts():
    yield experts(4, 16, bias=True, swiglu_limit=1.5, activation_alpha=1.702, activation_beta=1.0)
    yield experts(count=9, hidden=37, inner=21, k=3, bias=True, activation_type="gelu", normalize_routing_weights=0)
    yield experts(8, 16, zeros=True, up=True, shares=True, activation_type="silu")
    yield experts(2, swiglu_fusion=2, use_sparse_mixer=1, swiglu_limit=0.5, swiglu_limit_after_activation=1)
    yield experts(count=1, k=1, up=True, activation_type="relu2")


FAMILIES = {
    family.__name__.lstrip("_"): list(family())
    for family in (
        _elementwise,
        _reductions,
        _movement,
        _products,
        _convolutions,
        _pooling,
        _attention,
        _bytes,
        _low_bits,
        _experts,
    )
}
