"""Recipes that add one operator, or a few, to a graph."""

import math

import numpy as np
import onnx
from support.differential.builder import INTEGERS, is_static, least

RECIPES = {}
SMOOTH = [
    "Sqrt",
    "Exp",
    "Log",
    "Erf",
    "Tanh",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Elu",
    "Selu",
    "HardSigmoid",
    "LeakyRelu",
    "Reciprocal",
    "Sin",
    "Cos",
]
STEPWISE = ["Neg", "Abs", "Relu", "Relu", "Sign", "Floor", "Ceil", "Round", "ThresholdedRelu"]
HUGE = 2**63 - 1


def recipe(function):
    RECIPES[function.__name__] = function
    return function


def type_code(dtype):
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def activation(b, x):
    newer = ["HardSwish"] * (b.opset >= 14) + ["Mish"] * (b.opset >= 18) + ["Gelu"] * (b.opset >= 20)
    op = b.choice(["Relu", "Relu", "Clip", "Sigmoid", "Tanh", "LeakyRelu", "swish", *newer])
    if op == "Clip":
        return b(op, x, *b.choice([(0, 6), (-1,), (None, 0.5), (2, 1)]))
    return b.either_way("Mul", x, b("Sigmoid", x)) if op == "swish" else b(op, x)


@recipe
def unary(b):
    x = b.pick()
    for _ in range(b.between(1, 3)):
        x = activation(b, x) if b.chance(0.25) else b(b.choice(SMOOTH + STEPWISE), x)


@recipe
def arithmetic(b):
    x, op = b.pick(), b.choice(["Add", "Add", "Sub", "Mul", "Mul", "Div", "Min", "Max", "Sum", "Pow", "PRelu"])
    if op == "Pow":
        b(op, x, b.choice([2, 2, 3, 1, 0]))
    elif op == "PRelu":
        b(op, x, b.constant(b.data([1], x.dtype)))
    elif op in ("Min", "Max", "Sum") and b.chance(0.4):
        b(op, x, b.partner(x, may_widen=False), b.partner(x, may_widen=False))
    else:
        b.either_way(op, x, b.partner(x) if b.chance(0.75) else b.choice([0, -0.0, 1, -1, 2, 0.5]))


@recipe
def integer_arithmetic(b):
    x = b.pick("iu")
    if x.dtype.itemsize == 1 and b.opset < 14:
        x = b("Cast", x, to=type_code(np.int32))
    op = b.choice(
        ["Add", "Sub", "Mul", "Min", "Max", "Abs", "Div", "Mod", *["BitwiseAnd", "BitwiseXor"] * (b.opset >= 18)]
    )
    if op in ("Div", "Mod"):
        divisor = b.choice([1, 2, 3, 8, -2, -7] if x.dtype.kind == "i" else [1, 2, 7])
        given = b.input([], x.dtype, lambda *_: divisor) if b.chance(0.5) else divisor
        b(op, x, given, fmod=b.between(0, 1) if op == "Mod" else None)
    else:
        b(op, x) if op == "Abs" else b.either_way(op, x, b.partner(x))


@recipe
def comparison(b):
    x = b.pick("ffi")
    if x.dtype.kind == "f" and b.chance(0.2):
        condition = b("IsNaN" if x.dtype == np.float16 and b.opset < 20 else b.choice(["IsNaN", "IsInf"]), x)
    else:
        op = b.choice(["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"])
        condition = b.either_way(op, x, b.partner(x) if b.chance(0.7) else 0)
    if b.chance(0.4):
        other = b.partner(condition, may_widen=False)
        condition = b("Not", condition) if b.chance(0.4) else b(b.choice(["And", "Or", "Xor"]), condition, other)
    if b.chance(0.7):
        b("Where", condition, *b.random.sample([x, b.partner(x, may_widen=False)], 2))


@recipe
def casts(b):
    x = original = b.pick("ffib")
    for _ in range(b.between(1, 2)):
        x = b("Cast", x, to=type_code(b.choice([*b.floats[6:], *INTEGERS[1:], bool])))
    if b.chance(0.5):
        b("Cast", x, to=type_code(original.dtype))


@recipe
def transposes(b):
    x = b.pick("fffib", range(2, 6))
    for _ in range(b.between(1, 2)):
        x = b("Transpose", x, perm=b.random.sample(range(x.rank), x.rank) if b.chance(0.9) else None)


def sizes_of(b, x, start, end):
    return (
        b.slice(b("Shape", x), 0, start, end) if b.opset < 15 or b.chance(0.5) else b("Shape", x, start=start, end=end)
    )


@recipe
def reshapes(b):
    x = b.pick("fffib", range(1, 5))
    for _ in range(b.between(1, 2)):
        kept, last = b.between(0, x.rank - 1), x.shape[-1]
        match b.choice(["merge", "split", "flatten", "unsqueeze", "squeeze", "computed", "identity"]):
            case "merge":
                x = b("Reshape", x, b.ints(*[0] * kept, -1))
            case "split" if is_static(last) and last:
                factor = b.choice([f for f in range(1, last + 1) if last % f == 0])
                x = b("Reshape", x, b.ints(*[0] * (x.rank - 1), factor, last // factor))
            case "flatten":
                x = b("Flatten", x, axis=b.between(-x.rank, x.rank))
            case "squeeze" if 1 in x.shape and x.rank > 1:
                x = b("Squeeze", x, b.ints(x.shape.index(1) - b.choice([0, x.rank])))
            case "computed":
                parts = [sizes_of(b, x, kept, x.rank), sizes_of(b, x, 0, kept) if b.chance(0.5) else b.ints(-1)]
                x = b(
                    "Reshape", x, b("Concat", *parts, axis=0), allowzero=b.choice([None, 1]) if b.opset > 13 else None
                )
            case "identity":
                x = b("Dropout" if x.dtype.kind == "f" and b.chance(0.3) else "Identity", x)
            case _:
                x = b("Unsqueeze", x, b.ints(b.between(-x.rank - 1, x.rank)))


@recipe
def slices(b):
    x = b.pick("fffib", range(1, 5))
    axis = b.axis(x)
    for _ in range(b.between(1, 2)):
        step = b.choice([1, 1, 1, 2, 3, -1, -2])
        bounds = [b.choice([0, 0, 1, 2, -3, -HUGE]), b.choice([HUGE, HUGE, -1, 3, 5, 0])][:: 1 if step > 0 else -1]
        if b.chance(0.2):
            start = b.input([1], np.int64, lambda *_: [b.between(-3, 3)])
            x = b("Slice", x, start, b.ints(bounds[1]), b.ints(axis), b.ints(step))
        else:
            x = b.slice(x, axis, *bounds, step)
        axis = axis if b.chance(0.6) else b.axis(x)


@recipe
def split_and_concat(b):
    x = b.pick("fffi", range(1, 5))
    axis = b.axis(x)
    size = x.shape[axis]
    if is_static(size) and b.chance(0.6):
        cuts = [0, *sorted(b.between(0, size) for _ in range(b.between(1, 2))), size]
        parts = b("Split", x, b.ints(*np.diff(cuts)), outputs=len(cuts) - 1, axis=axis)
        parts = [b("Abs", part) if b.chance(0.4) else part for part in parts]
    else:
        shape = x.shape
        shape[axis] = b.size()
        parts = [x, b.weight(shape, x.dtype) if b.chance(0.4) else b.input(shape, x.dtype), x][: b.between(1, 3)]
    if b.chance(0.85):
        b("Concat", *(b.random.sample(parts, len(parts)) if b.chance(0.5) else parts), axis=axis)


@recipe
def repeats(b):
    x = b.pick("fffib", range(1, 4))
    if b.chance(0.3):
        b("Tile", x, b.ints(*(b.choice([1, 1, 2, 3]) for _ in x.shape)))
    elif b.chance(0.5):
        b("Expand", x, b("Shape", b.partner(x)))
    else:
        b("Expand", x, b.ints(*(b.choice([1, 2, 3]) if size == 1 else 1 for size in [1, *x.shape][b.between(0, 1) :])))


@recipe
def pad(b):
    x = b.pick("fffi", range(1, 5))
    mode = b.choice(["constant", "constant", "edge", "reflect"])
    room = [2 if mode == "constant" else min(2, max(least(size) - 1, 0)) for size in x.shape] * 2
    crop = [-min(least(size) // 2, 1) if mode == "constant" else 0 for size in x.shape] * 2
    pads = [b.between(low, high) if b.chance(0.5) else 0 for low, high in zip(crop, room, strict=True)]
    b("Pad", x, b.ints(*pads), *([b.choice([0, 3])] if mode == "constant" and b.chance(0.5) else []), mode=mode)


@recipe
def gather(b):
    x = b.pick("fffib", range(1, 4)) if b.chance(0.8) else b.weight([b.between(1, 9), b.between(1, 40)])
    axis, dtype = b.axis(x), b.choice([np.int64, np.int32])

    def in_range(shape, run):
        size = max(x.balls[run].value.shape[axis], 1)
        return b.numbers.integers(-size, size, shape)

    if b.chance(0.25):
        shape = x.shape
        shape[axis] = b.between(1, 4)
        b("GatherElements", x, b.input(shape, dtype, in_range), axis=axis)
    elif b.chance(0.5):
        b("Gather", x, b.constant(b.choice([0, -1, [0], [-1, 0, 0]]), dtype), axis=axis)
    else:
        b("Gather", x, b.input([b.size() for _ in range(b.between(0, 2))], dtype, in_range), axis=axis)


@recipe
def data_dependent_size(b):
    x = b.input([b.size(), b.size()])
    rows = b("NonZero", b.input(x.shape[:1], bool))
    b("Gather", x, b("Squeeze", rows, b.ints(0)), axis=0)


@recipe
def reduction(b):
    x = b.pick("ffffi", range(1, 5), lambda x: x.dtype.itemsize > 1)
    if x.dtype.itemsize == 1:
        x = b("Cast", x, to=type_code(np.int32))
    axes = [axis - b.choice([0, x.rank]) for axis in b.random.sample(range(x.rank), b.between(0, min(x.rank, 3)))]
    kinds = ["Sum", "Max", "Min", *["Mean", "L1", "L2", "SumSquare"] * (x.dtype.kind == "f")]
    if b.chance(0.2):
        op, last = b.choice(["ArgMax", "ArgMin"]), b.between(0, 1)
        b(op, x, axis=b.axis(x), keepdims=b.between(0, 1), select_last_index=last)
    elif b.chance(0.1) and (x.dtype != np.float16 or b.opset >= 14):
        b("CumSum", x, b.constant(b.axis(x)), exclusive=b.between(0, 1), reverse=b.between(0, 1))
    else:
        keepdims = b.between(0, 1)
        y = b.reduce(f"Reduce{b.choice(kinds)}", x, axes, keepdims)
        if keepdims and b.chance(0.5):
            b.either_way("Sub", x, y)


@recipe
def matmul(b):
    x = b.pick(ranks=range(1, 5), shape=[b.size(), b.choice([1, 3, 16, 31, 70])] if b.chance(0.4) else None)
    batch = [b.choice([size, 1]) for size in x.shape[:-2]][b.between(0, 2) :] if b.chance(0.4) else []
    columns = b.choice([b.size(), 15, 48, 49, 67])
    if b.chance(0.2):
        stored = b.weight([*batch, columns, x.shape[-1]], x.dtype)
        w = b("Transpose", stored, perm=[*range(len(batch)), len(batch) + 1, len(batch)])
    else:
        w = b.weight([*batch, x.shape[-1], columns] if b.chance(0.92) else x.shape[-1:], x.dtype)
    y = b("MatMul", x, w) if b.chance(0.9) or x.rank < 2 else b("MatMul", b.weight([columns, x.shape[-2]], x.dtype), x)
    epilogue(b, y)


def epilogue(b, y):
    for _ in range(b.choice([0, 1, 1, 2, 3])):
        y = activation(b, y) if b.chance(0.4) else b.either_way(b.choice(["Add", "Add", "Mul", "Sub"]), y, b.partner(y))


@recipe
def gemm(b):
    x, flip_x, flip_w = b.pick(ranks=[2]), b.between(0, 1), b.between(0, 1)
    rows, depth = x.shape[::-1] if flip_x else x.shape
    columns = b.choice([1, 5, 16, 35, 64])
    w = b.weight([columns, depth] if flip_w else [depth, columns], x.dtype)
    bias = [b.weight(b.choice([[columns], [rows, columns], [rows, 1], []]), x.dtype)] if b.chance(0.8) else []
    alpha, beta = b.choice([1.0, 1.0, 0.5]), b.choice([1.0, 1.0, 2.0])
    epilogue(b, b("Gemm", x, w, *bias, transA=flip_x, transB=flip_w, alpha=alpha, beta=beta))


def image(b):
    """A value with a static count of channels, and one to three axes of positions that are never empty."""
    positions = [b.choice([1, 4, 5, 7, 9, 18, (6, 11, 5), (9, 4, 13)]) for _ in range(b.choice([1, 2, 2, 2, 2, 2, 3]))]
    shape = [b.choice([1, 1, 2, b.dynamic_sizes[0]]), b.choice([1, 2, 3, 4, 6, 16, 17, 24]), *positions]
    return b.pick("f", [3, 4], lambda x: is_static(x.shape[1]) and min(map(least, x.shape[1:])) > 0, shape)


def window(b, x, *, dilates=True):
    """Attributes for a window that fits the padded input."""
    count = x.rank - 2
    kernel = [b.choice([1, 2, 3, 3, 5][: 4 if count > 2 else 5])] * count
    kernel[-1] = b.mostly(kernel[-1], 1, 2, 4)
    strides = b.choice([[1] * count, [1] * count, [2] * count, [b.between(1, 3) for _ in kernel]])
    dilations = [b.between(1, 2) for _ in kernel] if dilates and b.chance(0.2) else None
    if dilations is None and b.chance(0.15) and all(k >= s for k, s in zip(kernel, strides, strict=True)):
        return {"kernel_shape": kernel, "strides": strides, "auto_pad": b.choice(["SAME_UPPER", "SAME_LOWER"])}
    pads = b.choice([[0] * 2 * count, [k // 2 for k in kernel] * 2, [b.between(0, k - 1) for k in kernel * 2]])
    for axis, size in enumerate(x.shape[2:]):
        if (kernel[axis] - 1) * (dilations[axis] if dilations else 1) >= least(size):
            kernel[axis], pads[axis], pads[count + axis] = 1, 0, 0
    return {"kernel_shape": kernel, "strides": strides, "pads": pads, "dilations": dilations}


def convolve(b, x):
    channels, attributes = x.shape[1], window(b, x)
    group = b.choice([1, 1, channels, b.choice([g for g in range(1, channels + 1) if channels % g == 0])])
    filters = group * (b.choice([1, 1, 2, 3]) if group > 1 else b.choice([1, 3, 8, 16, 19, 40]))
    bias = [b.weight([filters], x.dtype)] if b.chance(0.6) else []
    if b.chance(0.75):
        w = b.weight([filters, channels // group, *attributes["kernel_shape"]], x.dtype)
        return b("Conv", x, w, *bias, group=group, **attributes)
    w = b.weight([channels, filters // group, *attributes["kernel_shape"]], x.dtype)
    extra = [b.between(0, stride - 1) for stride in attributes["strides"]] if "pads" in attributes else None
    return b("ConvTranspose", x, w, *bias, group=group, output_padding=extra, **attributes)


@recipe
def convolution(b):
    epilogue(b, convolve(b, image(b)))


@recipe
def large_layer(b):
    """Weights that stay in their own type, and enough channels for Winograd's method."""
    if b.chance(0.5):
        x = b.input([1, 48, *b.choice([(12, 12), (7, 20), ((9, 4, 13), 16)])])
        y = b("Conv", x, b.weight([48, 48, 3, 3]), b.weight([48]), pads=[b.between(0, 1)] * 4)
    else:
        y = b("MatMul", b.input([b.size(), 130]), b.weight([130, 140]))
    epilogue(b, y)


def pool(b, x):
    op = b.choice(["MaxPool", "MaxPool", "AveragePool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"])
    if op.startswith("Global"):
        return b(op, x)
    attributes = window(b, x, dilates=op == "MaxPool" or b.opset >= 19)
    attributes["ceil_mode"] = int("pads" in attributes and b.chance(0.3))
    return b(op, x, **attributes, count_include_pad=b.between(0, 1) if op == "AveragePool" else None)


@recipe
def pooling(b):
    pool(b, image(b))


@recipe
def rearranged_pixels(b):
    x = b.pick(ranks=[4], fits=lambda x: all(map(least, x.shape)), shape=[1, 8, b.choice([2, 6, (4, 2, 8)]), 4])
    match b.choice(["Resize", "Resize", "DepthToSpace", "SpaceToDepth", "Trilu"]):
        case "Resize":
            scales = b.constant([1, 1, b.choice([1, 2, 3]), b.choice([2, 1.5, 4])], np.float32)
            way = b.choice(["asymmetric", "half_pixel"])
            b("Resize", x, None, scales, coordinate_transformation_mode=way, nearest_mode=b.choice(["floor", None]))
        case "Trilu" if b.opset >= 14:
            b("Trilu", x, b.constant(b.between(-2, 2)), upper=b.between(0, 1))
        case "DepthToSpace":
            b("DepthToSpace", x, blocksize=2, mode=b.choice(["DCR", "CRD"]))
        case _:
            b("SpaceToDepth", x, blocksize=2)


@recipe
def normalization(b):
    x = b.pick(ranks=range(1, 5))
    op = b.choice(["Softmax", "LogSoftmax", "InstanceNormalization", "LayerNormalization", "RMSNormalization"])
    if op == "InstanceNormalization":
        x = image(b)
        b(op, x, *(b.constant(b.data(x.shape[1:2], x.dtype)) for _ in range(2)), epsilon=1e-3)
    elif "Norm" in op and b.opset >= (17 if op == "LayerNormalization" else 23):
        axis = b.mostly(-1, b.axis(x))
        shape = [size if is_static(size) else 1 for size in x.shape[axis:]]
        count = b.between(1, 2) if op == "LayerNormalization" else 1
        if math.prod(map(least, x.shape[axis:])):
            b(op, x, *(b.constant(b.data(shape, x.dtype)) for _ in range(count)), axis=axis, epsilon=1e-5)
    else:
        b(op if "Norm" not in op else "Softmax", x, axis=b.choice([-1, b.axis(x)]))


@recipe
def duplicate(b):
    """The same node again, or one that differs in its operator or in the order of its inputs."""
    if b.calls:
        call = b.choice(b.calls)
        op = b.mostly(call.op_type, {"Add": "Sub", "Min": "Max", "Floor": "Ceil"}.get(call.op_type, call.op_type))
        inputs = call.inputs[::-1] if op in ("Add", "Sub", "Mul", "Less") and b.chance(0.5) else call.inputs
        b(op, *inputs, outputs=call.count, **call.attributes)
