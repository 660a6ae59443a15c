"""Builds a graph node by node, and computes each node at once for a few sizes, so that every graph is valid."""

import random

import attrs
import numpy as np
import onnx_ir as ir
from support.differential.bounds import Ball, radius_of

import clika_core as clika
from clika_core.transform import evaluate

RUNS = 3
MAX_ELEMENTS = 60_000
FLOAT16, FLOAT32 = np.dtype(np.float16), np.dtype(np.float32)
#: ONNX prescribes the type that these work in, so they are not evaluated in float64.
AS_THEY_ARE = ("Cast", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Resize")
INTEGERS = [np.int64, np.int64, np.int32, np.int32, np.int8, np.uint8]
STATIC_SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 17, 33]


class Rejected(Exception):
    """The node would be invalid, or too large, at one of the sizes."""


@attrs.frozen(eq=False)
class Tensor:
    """A value in each run. In its shape, a size that differs between the runs is the tuple of those sizes.

    float16 is a storage format: the balls of a tensor with that `dtype` hold float32.
    """

    name: str
    dtype: np.dtype
    balls: list
    is_constant: bool = False

    def stored(self, run):
        """As an input, a constant or an output of a graph."""
        return self.balls[run].stored_as(self.dtype)

    @property
    def survives_storage(self):
        return all(np.array_equal(self.stored(run).value, self.balls[run].value, equal_nan=True) for run in range(RUNS))

    @property
    def shape(self):
        sizes = zip(*(ball.value.shape for ball in self.balls), strict=True)
        return [size[0] if len(set(size)) == 1 else size for size in sizes]

    @property
    def rank(self):
        return self.balls[0].value.ndim


@attrs.frozen(eq=False)
class Call:
    op_type: str
    inputs: list
    attributes: dict
    opset: int
    count: int
    outputs: list = attrs.Factory(list)

    def __call__(self, arrays, op_type=None):
        inputs = [None if array is None else ir.Value(name=f"x{i}") for i, array in enumerate(arrays)]
        names = [ir.Value(name=f"y{i}") for i in range(self.count)]
        node = ir.node(op_type or self.op_type, inputs, self.attributes, outputs=names)
        return evaluate(node, [x if x is None else np.asarray(x) for x in arrays], opset_imports={"": self.opset})

    def precisely(self, arrays):
        """The results from float64 arithmetic, in the types that the inputs give them."""
        results = self(arrays)
        if self.op_type in AS_THEY_ARE or not any(y.dtype == FLOAT32 for y in results):
            return results
        precise = self([x.astype(np.float64) if x is not None and x.dtype == FLOAT32 else x for x in arrays])
        with np.errstate(over="ignore"):
            return [exact.astype(y.dtype) for exact, y in zip(precise, results, strict=True)]


def held(ball):
    """As it is between nodes."""
    return Ball(ball.value.astype(FLOAT32), ball.radius) if ball.value.dtype == FLOAT16 else ball


def is_static(size):
    return isinstance(size, int)


def least(size):
    return size if is_static(size) else min(size)


class Builder:
    def __init__(self, seed):
        self.reseed(seed)
        self.opset = self.choice([13, 17, 18, 21, 23])
        self.has_specials, self.has_extremes = self.chance(0.3), self.chance(0.3)
        #: The type of most of the graph's floats.
        self.float = FLOAT16 if self.chance(1 / 3) else FLOAT32
        self.floats = [self.float] * 8 + [FLOAT32 if self.float == FLOAT16 else FLOAT16, np.float64]
        usual = [self.choice([2, 3, 4, 5, 9]) for _ in range(3)]
        self.dynamic_sizes = [(size, self.choice([1, 1, 6, 19]), self.choice([0, 0, 1, 8, 13])) for size in usual]
        self.calls, self.pool, self._count = [], [], 0

    def reseed(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.choice, self.between = self.random.choice, self.random.randint

    def chance(self, probability):
        return self.random.random() < probability

    def mostly(self, usual, *others):
        """What a pattern needs, or now and then one of its near misses."""
        return usual if self.chance(0.88) else self.choice(others)

    def size(self):
        return self.choice(self.dynamic_sizes) if self.chance(0.3) else self.choice(STATIC_SIZES)

    def data(self, shape, dtype):
        dtype = np.dtype(dtype)
        if np.prod(shape) > MAX_ELEMENTS:
            raise Rejected
        if dtype.kind == "b":
            return np.asarray(self.numbers.random(shape) < 0.6)
        if dtype.kind != "f":
            limits, reach = np.iinfo(dtype), 2**63 if dtype.itemsize == 1 or self.chance(0.15) else 9
            return self.numbers.integers(max(limits.min, -reach), min(limits.max, reach), shape, dtype, endpoint=True)
        if self.chance(0.3):  # Quarters give ties, zeros and exact sums.
            return np.asarray(self.numbers.integers(-12, 13, shape) / 4, dtype)
        return np.asarray(self.numbers.standard_normal(shape), dtype)

    def add_extremes(self, array):
        """Outliers, or a block of zeros or of a fill value such as marks missing data."""
        huge = 6e4 if array.dtype == FLOAT16 else 1e20
        if self.chance(0.4):
            for _ in range(self.between(1, 3)):
                array.flat[self.random.randrange(array.size)] = self.choice([300, -800, 9999, huge])
        else:
            block = tuple(slice(self.random.randrange(size) * self.chance(0.5), None) for size in array.shape)
            array[block] = self.choice([0, 0, -9999, huge])

    def input(self, shape, dtype=None, make=None):
        """`make(shape, run)` gives its data in place of random numbers."""
        arrays, dtype = [], self.float if dtype is None else dtype
        for run in range(RUNS):
            sizes = [size if is_static(size) else size[run] for size in shape]
            array = np.array(make(sizes, run) if make else self.data(sizes, dtype), dtype)
            is_free = not make and array.dtype.kind == "f" and array.size
            if is_free and self.has_extremes and self.chance(0.6):
                self.add_extremes(array)
            if is_free and self.has_specials and self.chance(0.5):
                for _ in range(self.between(1, 2)):
                    array.flat[self.random.randrange(array.size)] = self.choice(
                        [np.nan, np.inf, -np.inf, -0.0, 90, -90]
                    )
            arrays.append(array)
        tensor = self._tensor("x", arrays[0].dtype, map(Ball.exact, arrays))
        self.pool.append(tensor)
        return tensor

    def constant(self, value, dtype=None):
        array = np.array(value, dtype)
        return self._tensor("c", array.dtype, [Ball.exact(array)] * RUNS, is_constant=True)

    def ints(self, *values):
        return self.constant(values, np.int64)

    def weight(self, shape, dtype=None):
        """Mostly a constant, and otherwise an input."""
        dtype = self.float if dtype is None else dtype
        if all(map(is_static, shape)) and self.chance(0.85):
            return self.constant(self.data(shape, dtype))
        return self.input(shape, dtype)

    def pick(self, kinds="f", ranks=range(5), fits=lambda x: True, shape=None):
        """An earlier value, often the latest, or a new input."""
        found = [x for x in self.pool if x.dtype.kind in kinds and x.rank in ranks and fits(x)]
        if found and self.chance(0.85):
            return found[-1] if self.chance(0.6) else self.choice(found)
        dtype = self.choice({"f": self.floats, "i": INTEGERS, "u": [np.uint8], "b": [bool]}[self.choice(kinds)])
        return self.input(shape or [self.size() for _ in range(self.choice(ranks))], dtype)

    def partner(self, x, dtype=None, *, may_widen=True):
        """A value that broadcasts with `x`."""
        dtype = dtype or x.dtype
        found = [
            y for y in self.pool if y.dtype == dtype and y.shape == x.shape[x.rank - y.rank :] and y.rank <= x.rank
        ]
        if found and self.chance(0.35):
            return self.choice(found)
        shape = [self.choice([size, size, 1]) for size in x.shape[self.between(0, x.rank) :]]
        if shape and self.chance(0.1):  # A size that stretches in one run only.
            axis = self.random.randrange(len(shape))
            shape[axis] = (*([shape[axis]] * RUNS if is_static(shape[axis]) else shape[axis])[:-1], 1)
        if may_widen and self.chance(0.15):
            shape = [self.size() if size == 1 else size for size in [1, *x.shape][self.between(0, 1) :]]
        return self.weight(shape, dtype) if self.chance(0.6) else self.input(shape, dtype)

    def __call__(self, op_type, *inputs, outputs=1, **attributes):
        """Add a node. A Python number among the inputs is a constant of the first tensor's type."""
        dtype = next((x.dtype for x in inputs if isinstance(x, Tensor) and x.dtype != bool), self.float)
        inputs = [self.constant(x, dtype) if isinstance(x, int | float) else x for x in inputs]
        stored = {
            k: float(np.float32(v)) if isinstance(v, float) else v for k, v in attributes.items() if v is not None
        }
        call = Call(op_type, inputs, stored, self.opset, outputs)
        if len({x.dtype for x in inputs if x and x.dtype.kind == "f"}) > 1 and op_type != "Resize":
            raise Rejected
        runs = [self._compute(call, [x and x.balls[run] for x in inputs]) for run in range(RUNS)]
        if any(len({ball.value.ndim for ball in balls}) > 1 for balls in zip(*runs, strict=True)):
            raise Rejected
        for balls in zip(*runs, strict=True):
            dtype = balls[0].value.dtype
            is_half = dtype == FLOAT32 and op_type != "Cast" and any(x and x.dtype == FLOAT16 for x in inputs)
            call.outputs.append(self._tensor("v", FLOAT16 if is_half else dtype, balls))
        if op_type == "Cast" and call.outputs[0].dtype == inputs[0].dtype:  # It rounds nothing.
            call.outputs[0].balls[:] = inputs[0].balls
        self.calls.append(call)
        self.pool += call.outputs
        return call.outputs if outputs > 1 else call.outputs[0]

    def either_way(self, op_type, a, b):
        return self(op_type, *self.choice([(a, b), (b, a)]))

    def reduce(self, op_type, x, axes, keepdims=1):
        if self.opset >= 18 or op_type == "ReduceSum":
            return self(op_type, x, *[self.ints(*axes)][: len(axes)], keepdims=keepdims)
        return self(op_type, x, axes=axes or None, keepdims=keepdims)

    def slice(self, x, axis, start, end, step=1):
        return self("Slice", x, self.ints(start), self.ints(end), self.ints(axis), self.ints(step))

    def axis(self, x):
        return self.between(-x.rank, x.rank - 1)

    def _compute(self, call, balls):
        try:
            results = call.precisely([x and x.value for x in balls])
        except clika.ClikaError as error:
            if error.code is not clika.Status.INVALID_ARGUMENT:
                raise
            raise Rejected from error
        if any(y.size > MAX_ELEMENTS or y.ndim > 6 for y in results):
            raise Rejected
        return [Ball(np.array(y), radius_of(call, balls, y, position)) for position, y in enumerate(results)]

    def _tensor(self, prefix, dtype, balls, is_constant=False):
        self._count += 1
        return Tensor(f"{prefix}{self._count}", dtype, [held(ball) for ball in balls], is_constant)
