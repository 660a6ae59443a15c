"""Recipes for what optimizers and compilers fuse. Each choice made by `mostly` is, at times, a near miss."""

import math

import numpy as np
from support.differential.bounds import distance
from support.differential.builder import is_static, least
from support.differential.operators import HUGE, activation, convolve, image, pool, recipe, type_code, window


def rows(b):
    """A value whose last axis is static and not empty."""
    shape = [b.size() for _ in range(b.between(1, 2))] + [b.choice([4, 8, 17, 32, 50])]
    return b.pick("f", range(2, 5), lambda x: is_static(x.shape[-1]) and x.shape[-1] > 1, shape)


def other_than(b, x):
    """`x`, or a stranger of its shape in the place where a pattern needs it again."""
    return x if b.mostly(True, False) else b.input(x.shape, x.dtype)


@recipe
def convolution_block(b):
    x = image(b)
    if b.chance(0.3):
        borders = [b.mostly(0, 1) if axis == 1 else (axis > 1) * b.between(0, 2) for axis in [*range(x.rank)] * 2]
        x = b("Pad", x, b.ints(*borders), b.mostly(0, 1), mode=b.mostly("constant", "edge"))
    y = convolve(b, x) if b.chance(0.85) else pool(b, x)
    channels = y.shape[1]
    for _ in range(b.between(1, 3)):
        match b.choice(["norm", "norm", "Add", "Mul", "Sub", "Div", "activation", "residual", "convolution"]):
            case "norm":
                gain, shift, mean, root = (b.data([channels], y.dtype) for _ in range(4))
                parameters = (b.constant(p, y.dtype) for p in (gain, shift, mean, root**2 + 0.25))
                y = b("BatchNormalization", y, *parameters, epsilon=b.choice([1e-5, 0.125]))
            case "activation":
                y = activation(b, y)
            case "residual":
                y = b.either_way("Add", y, x if x.shape == y.shape else b.input(y.shape, y.dtype))
            case "convolution" if min(map(least, y.shape[1:])) > 0:
                y = convolve(b, y)
            case "Add" | "Mul" | "Sub" | "Div" as op:
                per_channel = [channels, *[1] * (y.rank - 2)]
                shape = b.mostly(per_channel, y.shape[-1:], [1, 1, *per_channel], [2, *per_channel], [])
                y = b.either_way(op, y, b.weight(shape, y.dtype))


@recipe
def squeeze_and_excite(b):
    x = image(b)
    pooled = b("GlobalAveragePool", x) if b.chance(0.5) else b.reduce("ReduceMean", x, [*range(2, x.rank)])
    w = b.weight([x.shape[1], x.shape[1], *[1] * (x.rank - 2)], x.dtype)
    b.either_way("Mul", other_than(b, x), b(b.choice(["Sigmoid", "HardSigmoid"]), b("Conv", pooled, w)))


@recipe
def spelt_out_norm(b):
    x = rows(b)
    if b.chance(0.3):
        x = b("Add", x, b.choice([b.input(x.shape, x.dtype), 100]))

    def mean(value):
        return b.reduce(b.mostly("ReduceMean", "ReduceSum"), value, b.mostly([-1], [-2], [-2, -1], [x.rank - 1]))

    centred = b("Sub", *b.mostly((x, m := mean(other_than(b, x))), (m, x))) if b.chance(0.6) else x
    squares = b("Pow", centred, b.mostly(2, 4)) if b.chance(0.6) else b("Mul", centred, centred)
    deviation = b("Sqrt", b.either_way("Add", mean(squares), b.mostly(1e-3, 0.5, b.constant([[[[0.25]]]], x.dtype))))
    numerator = b.mostly(centred, x)
    if b.chance(0.5):
        y = b("Div", numerator, deviation)
    else:
        y = b.either_way(
            "Mul", numerator, b("Reciprocal", deviation) if b.chance(0.5) else b("Div", b.mostly(1, 2), deviation)
        )
    for op in ("Mul", "Add")[: b.between(0, 2)]:
        y = b.either_way(op, y, b.weight(b.mostly(x.shape[-1:], x.shape[-2:], [x.shape[-2], 1], []), x.dtype))


@recipe
def spelt_out_gelu(b):
    x = b.pick()
    if b.chance(0.6):
        inner = other_than(b, x)
        scaled = b("Div", inner, b.mostly(math.sqrt(2), 1.41, 2)) if b.chance(0.5) else b("Mul", inner, math.sqrt(0.5))
        curve = b(b.mostly("Erf", "Tanh"), scaled)
    else:
        cube = b("Pow", x, b.mostly(3, 2)) if b.chance(0.6) else b("Mul", b("Mul", x, x), x)
        inner = b.either_way("Add", other_than(b, x), b.either_way("Mul", cube, b.mostly(0.044715, 0.045)))
        curve = b("Tanh", b.either_way("Mul", inner, b.mostly(math.sqrt(2 / math.pi), 0.8)))
    gate, half = b.either_way("Add", curve, b.mostly(1, 1.001)), b.mostly(0.5, 0.499)
    first, second, third = b.choice([(x, gate, half), (x, half, gate), (gate, half, x)])
    b.either_way("Mul", b.either_way("Mul", first, second), third)


@recipe
def spelt_out_softmax(b):
    x = rows(b)
    axis = b.choice([-1, -1, 0])
    peak = b.reduce(b.mostly("ReduceMax", "ReduceMin"), other_than(b, x), [b.mostly(axis, -2)])
    shifted = b("Sub", x, peak) if b.chance(0.85) else x
    powers = b("Exp", shifted)
    total = b.reduce(b.mostly("ReduceSum", "ReduceMean"), powers, [b.mostly(axis, -2)])
    b("Div", powers, total) if b.chance(0.6) else b("Sub", b.mostly(shifted, x), b("Log", total))


@recipe
def gated_projection(b):
    x, columns = rows(b), b.choice([8, 21, 48])
    gate, up = (b("MatMul", other_than(b, x), b.weight([x.shape[-1], columns], x.dtype)) for _ in range(2))
    b.either_way("Mul", b.either_way("Mul", b.mostly(gate, up), b("Sigmoid", gate)), up)


def rotate(b, x):
    half = x.shape[-1] // 2
    if b.mostly(True, False):
        cut = b.mostly(half, 1)
        low, high = b.slice(x, -1, 0, cut), b.slice(other_than(b, x), -1, cut, HUGE)
    else:
        low, high = b.slice(x, -1, 0, HUGE, 2), b.slice(x, -1, 1, HUGE, 2)
    turned = b("Concat", *b.mostly((negated := b("Neg", high), low), (low, negated), (high, low)), axis=-1)
    cos, sin = (b.weight(b.mostly([1, 1, *x.shape[2:]], x.shape, x.shape[-1:]), x.dtype) for _ in range(2))
    return b.either_way("Add", b.either_way("Mul", x, cos), b.either_way("Mul", turned, sin))


@recipe
def rotary(b):
    rotate(b, b.input([b.size(), b.between(1, 3), b.size(), b.choice([2, 8, 16, 34])]))


def heads_of(b, x, count, width):
    projected = b("MatMul", x, b.constant(b.data([x.shape[-1], count * width], x.dtype) / x.dtype.type(4)))
    if b.chance(0.4):
        projected = b.either_way("Add", projected, b.weight([count * width], x.dtype))
    return b("Transpose", b("Reshape", projected, b.ints(0, 0, count, width)), perm=[0, 2, 1, 3])


def share_heads(b, x, copies):
    """Each head `copies` times in a row; the near miss repeats the whole set of heads."""
    if copies == 1:
        return x
    axis = b.mostly(2, 1)
    repeated = b("Expand", b("Unsqueeze", x, b.ints(axis)), b.ints(*(copies if i == axis else 1 for i in range(5))))
    tail = b.slice(b("Shape", x), 0, 2, 4)
    return b("Reshape", repeated, b("Concat", b.ints(0, x.shape[1] * copies), tail, axis=0))


def masked(b, scores):
    batch, heads, queries, keys = scores.shape
    shape = b.choice([[batch, 1, 1, keys], [batch, 1, queries, keys], [queries, keys], [1, heads, queries, 1]])
    causal = b.chance(0.3) and shape[-2:] == [queries, keys]
    keep = b.input(shape, bool, (lambda sizes, run: np.tril(np.ones(sizes), sizes[-1] - sizes[-2])) if causal else None)
    fill = b.constant(b.choice([-np.inf, np.finfo(scores.dtype).min, -1e4, -2]), scores.dtype)
    match b.choice(["Add", "Add", "Where", "Mul", "bias", "none"]):
        case "Add":
            return b.either_way("Add", scores, b("Where", keep, b.constant(0, scores.dtype), fill))
        case "Where":
            return b("Where", keep, *b.mostly((scores, fill), (fill, scores)))
        case "Mul":
            dropped = b("Sub", 1, b("Cast", keep, to=type_code(scores.dtype)))
            return b("Add", scores, b("Mul", dropped, b.choice([-1e4, float(np.finfo(scores.dtype).min)])))
        case "bias":
            return b("Add", scores, b.weight(shape, scores.dtype))
    return scores


def probabilities(b, scores):
    """Exporters often cast around the softmax. A fused kernel may then leave the probabilities unrounded."""
    op, axis = b.mostly("Softmax", "LogSoftmax"), b.mostly(-1, 3, -2)
    if scores.dtype != np.float16 or b.chance(0.5):
        return b(op, scores, axis=axis)
    wide = b(op, b("Cast", scores, to=type_code(np.float32)), axis=axis)
    narrow = b("Cast", wide, to=type_code(np.float16))
    for run, (before, after) in enumerate(zip(wide.balls, narrow.balls, strict=True)):
        with np.errstate(invalid="ignore"):
            reach = distance(before.value, after.value) + before.radius
        narrow.balls[run] = after._replace(radius=np.maximum(after.radius, reach))
    return narrow


@recipe
def attention(b):
    batch, length = b.choice([1, 2, (1, 3, 2)]), b.choice([1, 5, 17, (4, 1, 35), (7, 18, 1)])
    heads, copies, width = b.between(1, 3), b.choice([1, 1, 2, 3]), b.choice([2, 8, 16, 20])
    if b.chance(0.5):
        x = b.input([batch, length, b.choice([4, 9])])
        q, k, v = (heads_of(b, x, count, width) for count in (heads * copies, heads, heads))
    else:
        q = b.input([batch, heads * copies, length, width])
        keys, shared = b.choice([length, 3, 40, (2, 67, 16)]), b.mostly(batch, 1)
        k, v = (b.input([shared, heads, keys, size]) for size in (width, b.mostly(width, 3)))
    if b.chance(0.2):
        q, k = rotate(b, q), rotate(b, k)
    if b.chance(0.3):
        past = b.choice([(0, 5, 6), (3, 0, 33), 2])
        k, v = (b("Concat", b.input([*y.shape[:2], past, y.shape[3]]), y, axis=-2) for y in (k, v))
    k, v = b("Transpose", share_heads(b, k, copies), perm=[0, 1, 3, 2]), share_heads(b, v, copies)
    scale = b.mostly(width**-0.5, -0.5, b.constant(b.data([heads * copies, 1, 1], b.float)))
    match b.choice(["before", "both", "after", "divide"]):
        case "before":
            scores = b("MatMul", b("Mul", q, scale), k)
        case "both":
            scores = b("MatMul", b("Mul", q, width**-0.25), b("Mul", k, width**-0.25))
        case "after":
            scores = b.either_way("Mul", b("MatMul", q, k), scale)
        case _:
            scores = b("Div", b("MatMul", q, k), width**0.5)
    weights = probabilities(b, masked(b, scores))
    if b.chance(0.25):
        weights = b("Where", b("IsNaN", weights), b.constant(b.mostly(0, 1), b.float), weights)
    y = b("MatMul", weights, v)
    if b.chance(0.6):
        b("Reshape", b("Transpose", y, perm=b.mostly([0, 2, 1, 3], [0, 2, 3, 1])), b.ints(0, 0, -1))


def scale_type(b):
    return b.float if b.opset >= 19 else np.dtype(np.float32)


def quantization(b, dtype=None):
    dtype = dtype or b.choice([np.uint8, np.uint8, np.int8])
    zero_point = b.choice([0, 128 + np.iinfo(dtype).min, int(b.data([], dtype))])
    return b.constant(b.choice([0.125, 0.02, 0.05, 0.3]), scale_type(b)), b.constant(zero_point, dtype)


def through_integers(b, x):
    parameters = quantization(b)
    back = b.mostly(parameters, quantization(b, parameters[1].dtype))
    return b("DequantizeLinear", b("QuantizeLinear", x, *parameters), *back)


def quantized_weight(b, shape, axis):
    dtype, axis = b.mostly(np.int8, np.uint8), b.mostly(axis, 1 - axis)
    per = [shape[axis]] if b.chance(0.6) and shape[axis] > 1 else []
    scale = b.constant(b.numbers.uniform(0.001, 0.004, per), scale_type(b))
    zero_point = b.constant(b.mostly(np.zeros(per), b.data(per, dtype)), dtype)
    return b("DequantizeLinear", b.constant(b.data(shape, dtype)), scale, zero_point, axis=axis if per else None)


@recipe
def quantized_layer(b):
    op = b.choice(["Conv", "Conv", "MatMul", "Add", "pool"])
    x = rows(b) if op == "MatMul" else image(b)
    x = through_integers(b, x if x.dtype == scale_type(b) else b("Cast", x, to=type_code(scale_type(b))))
    filters = b.choice([1, 5, 16, 35])
    if op == "Conv":
        attributes, group = window(b, x), b.choice([1, 1, x.shape[1]])
        filters = filters if group == 1 else group
        w = quantized_weight(b, [filters, x.shape[1] // group, *attributes["kernel_shape"]], 0)
        bias = b(
            "DequantizeLinear",
            b.constant(b.numbers.integers(-999, 999, filters), np.int32),
            b.constant(1e-3, scale_type(b)),
        )
        y = b(op, x, w, *[bias][: b.between(0, 1)], group=group, **attributes)
    elif op == "MatMul":
        y = b(op, x, quantized_weight(b, [x.shape[-1], filters], 1))
    else:
        y = pool(b, x) if op == "pool" else b(op, x, through_integers(b, b.partner(x)))
    through_integers(b, activation(b, y) if b.chance(0.5) else y)


@recipe
def dynamically_quantized_matmul(b):
    x, columns, dtype = (
        b.input([b.size(), b.choice([3, 16, 37, 64])], np.float32),
        b.choice([1, 16, 35]),
        b.mostly(np.int8, np.uint8),
    )
    q, scale, zero_point = b("DynamicQuantizeLinear", x, outputs=3)
    per = b.choice([[], [columns]])
    w, w_zero = (
        b.constant(b.data([x.shape[-1], columns], dtype)),
        b.constant(b.mostly(np.zeros(per), b.data(per, dtype)), dtype),
    )
    sums = b("MatMulInteger", q, w, b.mostly(zero_point, b.constant(3, np.uint8)), w_zero)
    factor = b("Mul", scale, b.constant(b.numbers.uniform(0.001, 0.004, per), np.float32))
    b.either_way("Mul", b("Cast", sums, to=type_code(np.float32)), factor)
