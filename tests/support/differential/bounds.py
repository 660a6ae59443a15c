"""How far a correct implementation may be from a float64 evaluation of each node, element by element.

Each value carries a radius, which grows from node to node by the operator's own sensitivity and rounding. So a sum
that cancels keeps the error of its terms, and a Floor is held to the exact answer except right next to a step. An
infinite radius marks an element that ONNX, or the order of rounding, leaves open.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

OPEN = np.inf
#: Units of rounding allowed to a polynomial or table in the place of a library function.
APPROXIMATION = 8
RULES = {}


class Ball(NamedTuple):
    value: np.ndarray
    radius: np.ndarray

    @classmethod
    def exact(cls, value):
        return cls(value, np.zeros(value.shape))

    def stored_as(self, dtype):
        """Rounded to a narrower float type: the radius reaches whatever the values within it round to."""
        if dtype == self.value.dtype:
            return self
        with np.errstate(all="ignore"):
            value = self.value.astype(dtype)
            radius = np.maximum(*(distance(end.astype(dtype), value) for end in _both_ends(self)))
        return Ball(value, np.where(self.radius == OPEN, OPEN, radius))

    @property
    def size(self):
        """The magnitudes of the finite elements."""
        return np.nan_to_num(np.abs(wide(self.value)), posinf=0)


def wide(array):
    return np.asarray(array, np.float64)


def is_float(array):
    return array.dtype.kind == "f"


def unit(count, dtype):
    """The relative error of `count` roundings on each side, and of the result's own."""
    return (count + 1) * float(np.finfo(dtype).eps)


def distance(a, b):
    """Zero between equal infinities and between NaNs, and infinite from those to anything else."""
    if not is_float(a):
        return np.where(a == b, 0, np.maximum(np.abs(wide(a) - wide(b)), 1))
    gap = np.nan_to_num(np.abs(wide(a) - wide(b)), nan=OPEN, posinf=OPEN)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gap)


def radius_of(call, inputs, y, position):
    """`call` has the node's `op_type` and `attributes`, and computes it, or another operator, on other arrays."""
    with np.errstate(all="ignore"):
        radius = RULES[call.op_type](call, y, *inputs)
        radius = np.nan_to_num(radius[position] if isinstance(radius, list) else radius, nan=OPEN, posinf=OPEN)
        if is_float(y):
            may_overflow = np.isfinite(y) & (radius > 0) & (np.abs(wide(y)) + radius > np.finfo(y.dtype).max)
            radius = np.where(may_overflow, OPEN, np.where(np.isfinite(y) | (radius == OPEN), radius, 0))
    return np.broadcast_to(radius, y.shape).astype(np.float64)


def rule(names):
    def register(function):
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def rounding(y, count, magnitude):
    return unit(count, y.dtype) * magnitude + float(np.finfo(y.dtype).tiny)


def values(inputs):
    return [x and x.value for x in inputs]


@rule("Shape")
def of_shapes(call, y, x):
    return 0


@rule("MatMulInteger DynamicQuantizeLinear NonZero")
def all_or_nothing(call, y, *inputs):
    return OPEN if any(x.radius.any() or not np.isfinite(x.value).all() for x in inputs) else 0


@rule("Identity Dropout Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Expand Tile Gather GatherElements")
@rule("DepthToSpace SpaceToDepth Trilu Resize")
def moved(call, y, x, *others):
    return call([x.radius, *values(others)])


@rule("Pad")
def padded(call, y, x, pads, fill=None):
    return call([x.radius, pads.value])


@rule("Concat")
def joined(call, y, *inputs):
    return call([x.radius for x in inputs])


@rule("Where")
def chosen(call, y, condition, a, b):
    return np.where(condition.radius > 0, OPEN, np.where(condition.value, a.radius, b.radius))


@rule("MaxPool GlobalMaxPool ReduceMax ReduceMin")
def extreme(call, y, x, *axes):
    return np.maximum(call([x.radius, *values(axes)], call.op_type.replace("Min", "Max"))[0], 0)


@rule("ArgMax ArgMin")
def position_of_extreme(call, y, x):
    is_open = (x.radius > 0) | np.isnan(x.value)
    return np.where(is_open.any(call.attributes["axis"], keepdims=bool(call.attributes["keepdims"])), OPEN, 0)


@rule("Equal")
def equality(call, y, a, b):
    reach = a.radius + b.radius
    return np.where((reach > 0) & (distance(*np.broadcast_arrays(a.value, b.value)) <= reach), OPEN, 0)


@rule("Neg Abs Relu Sign Floor Ceil Round Clip Min Max ThresholdedRelu IsNaN IsInf Not And Or Xor Mod")
@rule("Less LessOrEqual Greater GreaterOrEqual BitwiseAnd BitwiseXor")
def at_the_corners(call, y, *inputs):
    """For an operator that is monotonic in each input: the most that it moves as they go to their ends."""
    present = [x for x in inputs if x]
    if not any(is_float(x.value) for x in present):
        return np.where(sum(x.radius for x in present) > 0, OPEN, 0)
    radius = np.where(sum(x.radius for x in present) == OPEN, OPEN, np.zeros(y.shape))
    if any(x.radius.any() for x in present):
        for corner in itertools.product(*(_ends(x) if x else [None] for x in inputs)):
            radius = np.maximum(radius, distance(call(corner)[0], y))
    return radius


def _ends(x):
    return _both_ends(x) if x.radius.any() else [x.value]


def _both_ends(x):
    if not is_float(x.value):
        limits = np.iinfo(x.value.dtype)
        return [np.clip(x.value + way * x.radius, limits.min, limits.max).astype(x.value.dtype) for way in (-1, 1)]
    dtype = x.value.dtype.type
    ends = (np.nextafter((x.value + way * x.radius).astype(dtype), dtype(way * np.inf)) for way in (-1, 1))
    return [np.where(x.radius > 0, end, x.value) for end in ends]


@rule("Cast")
def cast(call, y, x):
    radius = at_the_corners(call, y, x)
    if is_float(x.value) and y.dtype.kind in "iu":
        limits = np.iinfo(y.dtype)
        fits = (wide(x.value) - x.radius > limits.min - 1) & (wide(x.value) + x.radius < limits.max)
        return np.where(fits, radius, OPEN)
    return radius


@rule("QuantizeLinear")
def quantized(call, y, x, *parameters):
    moves = [distance(call([end, *values(parameters)])[0], y) for end in _ends(x)]
    return np.where(np.isnan(x.value) | (x.radius == OPEN), OPEN, np.max(moves, 0))


@rule("DequantizeLinear")
def dequantized(call, y, x, scale, *zero_point):
    return x.radius * scale.size.max() + rounding(y, 2, np.abs(wide(y)))


_EXACT_IN_FLOAT64 = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}


@rule("Add Sub Sum Mul Div Reciprocal Pow Sqrt Exp Log Erf Tanh Sigmoid Softplus Softsign Elu Selu HardSigmoid")
@rule("LeakyRelu PRelu")
def rounded(call, y, *inputs):
    radius, op, size = at_the_corners(call, y, *inputs), call.op_type, np.abs(wide(y))
    if not is_float(y):
        return radius
    if op in ("Add", "Sub", "Sum"):
        error = rounding(y, len(inputs), sum(x.size for x in inputs))
    elif op in ("Mul", "Div", "Reciprocal", "Sqrt", "LeakyRelu", "PRelu"):
        error = rounding(y, 2, size)
    elif op in ("Exp", "Pow"):
        error = rounding(y, APPROXIMATION, size * (1 + np.nan_to_num(np.abs(np.log(size)), posinf=0)))
    else:
        error = rounding(y, APPROXIMATION, 1 + size)
    if op in _EXACT_IN_FLOAT64 and y.dtype != np.float64:
        a, b = inputs
        is_exact = (_EXACT_IN_FLOAT64[op](wide(a.value), wide(b.value)) == y) & (radius == 0)
        error = np.where(is_exact, 0, error)
    finite_inputs = sum(np.where(np.isfinite(x.value), 0, 1) for x in inputs) == 0
    is_open = np.isinf(y) & finite_inputs & (op != "Log")  # An overflow, or a pole with the sign of a zero.
    if op in ("Div", "Reciprocal"):
        is_open = is_open | (np.abs(inputs[-1].value) <= inputs[-1].radius)
    return np.where(is_open, OPEN, radius + np.where(np.isfinite(y), error, 0))


@rule("Sin Cos Gelu HardSwish Mish")
def with_bounded_slope(call, y, x):
    return 1.5 * x.radius + rounding(y, APPROXIMATION, 1 + x.size)


@rule("MatMul Gemm Conv ConvTranspose")
@rule("AveragePool GlobalAveragePool ReduceSum ReduceMean ReduceL1 ReduceSumSquare CumSum")
def summed(call, y, *inputs):
    """The terms may be added in any order, so the error goes with the sum of their magnitudes."""
    if not is_float(y):
        return OPEN if any(x.radius.any() for x in inputs) else 0

    def on(array_of):
        return wide(call([array_of(x) if is_float(x.value) else x.value for x in inputs])[0])

    magnitude, widest = on(lambda x: x.size), on(lambda x: x.size + x.radius)
    radius = widest - magnitude + rounding(y, _terms(call, y, *inputs) + 4, widest)
    is_open = ~(widest < np.finfo(y.dtype).max / 4)
    if (
        any(((x.radius > 0) & (x.size <= x.radius)).any() for x in inputs)
        and sum(is_float(x.value) for x in inputs) > 1
    ):
        is_open |= ~np.isfinite(y)  # An infinity may meet a factor of either sign.
    return np.where(is_open, OPEN, radius)


def _terms(call, y, x, w=None, *bias):
    if call.op_type in ("MatMul", "Gemm"):
        return x.value.shape[0 if call.attributes.get("transA") else -1]
    if call.op_type.startswith("Conv"):
        return w.value.size // y.shape[1]
    if call.op_type == "CumSum":
        return x.value.shape[w.value]
    return math.prod(call.attributes.get("kernel_shape", [x.value.size // max(y.size, 1)]))


@rule("ReduceL2")
def length(call, y, x, *axes):
    squares_fit = wide(y) < math.sqrt(np.finfo(y.dtype).max) / 2
    underflow = math.sqrt(np.finfo(y.dtype).tiny)
    radius = call([x.radius, *values(axes)])[0] + rounding(y, _terms(call, y, x) + 4, wide(y)) + underflow
    return np.where(squares_fit, radius, OPEN)


@rule("Softmax LogSoftmax")
def softmax(call, y, x):
    axis = call.attributes["axis"]
    shifted = wide(x.value) - wide(x.value).max(axis, keepdims=True, initial=-np.inf)
    reach = x.radius + rounding(y, 2, np.nan_to_num(np.abs(shifted), posinf=0))
    total = np.log(np.exp(shifted).sum(axis, keepdims=True))
    spread = np.log(np.exp(shifted + reach).sum(axis, keepdims=True)) - np.log(
        np.exp(shifted - reach).sum(axis, keepdims=True)
    )
    in_logs = reach + spread + unit(x.value.shape[axis] + 2 * APPROXIMATION, y.dtype)
    if call.op_type == "Softmax":
        radius = np.exp(shifted - total + in_logs) - np.exp(shifted - total) + 4 * float(np.finfo(y.dtype).tiny)
    else:
        radius = np.where(np.isinf(y) & np.isfinite(x.value), OPEN, in_logs + rounding(y, 2, total))
    return np.where((x.radius == OPEN).any(axis, keepdims=True), OPEN, np.where(np.isnan(y), 0, radius))


@rule("BatchNormalization")
def batch_norm(call, y, x, *parameters):
    gain, shift, mean, variance = (p.size.reshape(-1, *[1] * (y.ndim - 2)) for p in parameters)
    factor = gain / np.sqrt(variance + call.attributes["epsilon"])
    magnitude = (x.size + mean) * factor + shift
    return np.where(magnitude < np.finfo(y.dtype).max / 4, x.radius * factor + rounding(y, 8, magnitude), OPEN)


@rule("LayerNormalization RMSNormalization InstanceNormalization")
def normalized(call, y, x, gain, shift=None):
    if y.size == 0:
        return 0
    gain, shift = gain.size, shift.size if shift else 0
    axes = tuple(range(call.attributes.get("axis", 2) % y.ndim, y.ndim))
    if call.op_type == "InstanceNormalization":
        gain, shift = (p.reshape(-1, *[1] * (y.ndim - 2)) for p in (gain, shift))
    # Unless told otherwise, the statistics are float32 even for a wider input.
    error = unit(math.prod(y.shape[axis] for axis in axes) + 8, min(y.dtype, np.dtype(np.float32)))
    centred, reach = np.nan_to_num(wide(x.value), posinf=0, neginf=0), x.radius
    if call.op_type != "RMSNormalization":
        centred = centred - centred.mean(axes, keepdims=True)
        reach = reach + (reach + error * x.size).mean(axes, keepdims=True)
    deviation = np.sqrt((centred**2).mean(axes, keepdims=True) + call.attributes["epsilon"])
    z, worst = np.abs(centred) / deviation, reach.max(axes, keepdims=True)
    radius = ((reach + z * worst) / (deviation - worst) + z * error) * gain + rounding(y, 2, shift)
    return np.where((worst < deviation / 2) & (x.size.max(axes, keepdims=True) < 1e15), radius, OPEN)
