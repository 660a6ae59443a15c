"""Graphs that tempt an optimizer into a rewrite which changes their meaning."""

import numpy as np
from numpy.random import Generator

from clika_core.conformance._suites.field.building import F32, Example, case, grid, ints, model
from clika_core.conformance._suites.field.formulas import batchnorm, batchnorm_weights, conv2d


@case
def fused_intermediates_are_graph_outputs(rng: Generator) -> Example:
    w, b, x = grid(rng, 4, 3, 3, 3), grid(rng, 4, 1, 1), grid(rng, 1, 3, 5, 5)
    m = model(
        """g (float[1,3,5,5] x) => (float[1,4,3,3] raw, float[1,4,3,3] biased, float[1,4,3,3] y) {
            raw = Conv(x, w)
            biased = Add(raw, b)
            y = Relu(biased)
        }""",
        w=w,
        b=b,
    )
    raw = conv2d(x, w)
    return m, [([x], [raw, raw + b, np.maximum(raw + b, 0)])]


@case
def zero_pad_before_maxpool_stays_zero(rng: Generator) -> Example:
    m = model(
        """g (float[1,2,5,5] x) => (float[1,2,3,3] y) {
            padded = Pad(x, pads)
            y = MaxPool<kernel_shape=[3,3], strides=[2,2]>(padded)
        }""",
        pads=ints(0, 0, 1, 1, 0, 0, 1, 1),
    )
    x = -1 - np.abs(grid(rng, 1, 2, 5, 5))
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    y = np.zeros((1, 2, 3, 3))
    for i, j in np.ndindex(3, 3):
        y[:, :, i, j] = padded[:, :, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3].max((2, 3))
    return m, [([x], [y])]


@case
def overridable_initializer_is_not_folded(rng: Generator) -> Example:
    default, override, x = grid(rng, 3), grid(rng, 3) + 5, grid(rng, 2, 3)
    m = model(
        """g (float[2,3] x, float[3] gain) => (float[2,3] y) {
            tripled = Mul(gain, three)
            y = Add(x, tripled)
        }""",
        gain=default,
        three=F32(3),
    )
    return m, [([x], [x + 3 * default]), ([x, override], [x + 3 * override]), ([-x], [3 * default - x])]


@case
def subgraph_reads_output_of_removed_noop(rng: Generator) -> Example:
    m = model(
        """g (float[4] x, bool outer, bool inner) => (float[4] y) {
            size = Abs(x)
            same_type = Cast<to=1>(size)
            flipped = Neg(x)
            alias = Identity(flipped)
            y = If(outer) <
                then_branch = a () => (float[4] nested) {
                    nested = If(inner) <
                        then_branch = aa () => (float[4] total) { total = Add(same_type, alias) },
                        else_branch = ab () => (float[4] product) { product = Mul(same_type, alias) }
                    >
                },
                else_branch = b () => (float[4] passed) { passed = Identity(same_type) }
            >
        }"""
    )
    x = np.array([-1.5, 0.25, 3, -4], F32)
    return m, [
        ([x, True, True], [np.abs(x) - x]),
        ([x, True, False], [np.abs(x) * -x]),
        ([x, False, True], [np.abs(x)]),
    ]


@case
def cse_respects_output_count(rng: Generator) -> Example:
    # The two Split nodes have the same inputs and attributes; only their outputs differ.
    m = model(
        """g (float[12] x) => (float[6] halves, float[4] thirds) {
            h0, h1 = Split<axis=0>(x)
            t0, t1, t2 = Split<axis=0>(x)
            halves = Sub(h0, h1)
            thirds = Sum(t0, t1, t2)
        }""",
        opset=13,
    )
    x = grid(rng, 12)
    return m, [([x], [x[:6] - x[6:], x[:4] + x[4:8] + x[8:]])]


@case
def batchnorm_after_grouped_convtranspose(rng: Generator) -> Example:
    w, b, x, bn = grid(rng, 4, 3, 3, 2), grid(rng, 6), grid(rng, 1, 4, 3, 3), batchnorm_weights(rng, 6)
    m = model(
        """g (float[1,4,3,3] x) => (float[1,6,7,6] y) {
            up = ConvTranspose<group=2, strides=[2,2]>(x, w, b)
            y = BatchNormalization<epsilon=0.125>(up, gain, shift, mean, var)
        }""",
        w=w,
        b=b,
        **bn,
    )
    up = np.zeros((1, 6, 7, 6)) + b[:, None, None]
    for c, i, j in np.ndindex(4, 3, 3):
        first = c // 2 * 3
        up[0, first : first + 3, 2 * i : 2 * i + 3, 2 * j : 2 * j + 2] += x[0, c, i, j] * w[c]
    return m, [([x], [batchnorm(up, epsilon=0.125, **bn)])]


@case
def lossy_cast_chains_are_kept(rng: Generator) -> Example:
    m = model(
        """g (float[6] x, int32[4] n) => (float[6] whole, float[6] flag, float[6] coarse, int32[4] low_byte) {
            as_int = Cast<to=6>(x)
            whole = Cast<to=1>(as_int)
            as_bool = Cast<to=9>(x)
            flag = Cast<to=1>(as_bool)
            as_half = Cast<to=10>(x)
            widened = Cast<to=1>(as_half)
            coarse = Sub(widened, x)
            as_byte = Cast<to=2>(n)
            low_byte = Cast<to=6>(as_byte)
        }"""
    )
    # Fractions are positive and below one half: truncating, flooring and rounding all agree.
    x = np.array([0, 0.25, 7.375, -12, 4097.25, 9001], F32)
    n = np.array([-3, 5, 256, 1000], np.int32)
    return m, [([x, n], [np.trunc(x), x != 0, x.astype(np.float16).astype(F32) - x, n % 256])]


@case
def relu_then_clip_with_omitted_bounds(rng: Generator) -> Example:
    m = model(
        """g (float[6] x, float[6] z) => (float[6] floor_only, float[6] ceiling_only) {
            rx = Relu(x)
            floor_only = Clip(rx, low)
            rz = Relu(z)
            ceiling_only = Clip(rz, "", high)
        }""",
        low=F32(-2),
        high=F32(1.5),
    )
    x = np.array([-9, -1, 0, 0.5, 2, 1e6], F32)
    return m, [([x, x[::-1]], [np.maximum(x, 0), np.clip(x[::-1], 0, 1.5)])]


@case
def matmul_add_where_bias_widens_result(rng: Generator) -> Example:
    w, v, deep, wide, x = grid(rng, 4, 5), grid(rng, 4, 1), grid(rng, 2, 1, 1, 5), grid(rng, 1, 6), grid(rng, 3, 4)
    m = model(
        """g (float[3,4] x) => (float[2,1,3,5] more_axes, float[3,6] more_columns) {
            p = MatMul(x, w)
            more_axes = Add(p, deep)
            q = MatMul(x, v)
            more_columns = Add(wide, q)
        }""",
        w=w,
        v=v,
        deep=deep,
        wide=wide,
    )
    return m, [([x], [x @ w + deep, wide + x @ v])]


@case
def shape_folding_honours_start_and_end(rng: Generator) -> Example:
    m = model(
        """g (float[2,3,4,5] x) => (int64[2] middle, int64[1] clamped, float[R,H,W] planes) {
            middle = Shape<start=-3, end=-1>(x)
            clamped = Shape<start=3, end=9>(x)
            tail = Shape<start=2>(x)
            target = Concat<axis=0>(rest, tail)
            planes = Reshape(x, target)
        }""",
        rest=ints(-1),
    )
    x = grid(rng, 2, 3, 4, 5)
    return m, [([x], [x.shape[-3:-1], x.shape[3:9], x.reshape(-1, *x.shape[2:])])]


@case
def nested_function_forwards_attributes(rng: Generator) -> Example:
    m = model(
        """g (float[5] x) => (float[5] gentle, float[5] steep) {
            gentle = local.Block<leak=0.25>(x)
            steep = local.Block<leak=3.0>(x)
        }
        <domain: "local", opset_import: ["" : 17]>
        Act<slope>(x) => (y) {
            y = LeakyRelu<alpha: float = @slope>(x)
        }
        <domain: "local", opset_import: ["" : 17, "local" : 1]>
        Block<leak>(x) => (y) {
            t = local.Act<slope: float = @leak>(x)
            y = Add(t, x)
        }""",
    )
    x = np.array([-4, -0.5, 0, 1, 2.5], F32)
    return m, [([x], [np.where(x < 0, leak * x, x) + x for leak in (0.25, 3)])]


@case
def unnamed_dynamic_dims_are_not_equal(rng: Generator) -> Example:
    m = model(
        """g (float[?,4] a, float[?,4] b) => (float[?,4] stretched, float[?,4] joined) {
            na = Neg(a)
            ra = Relu(na)
            nb = Abs(b)
            like_b = Shape(nb)
            stretched = Expand(ra, like_b)
            fb = Floor(nb)
            joined = Concat<axis=0>(ra, fb)
        }"""
    )
    sets = []
    for rows_a, rows_b in ((3, 3), (1, 7), (5, 1)):
        a, b = grid(rng, rows_a, 4), grid(rng, rows_b, 4)
        ra = np.maximum(-a, 0)
        sets.append(([a, b], [ra * np.ones(b.shape), np.concatenate([ra, np.floor(np.abs(b))])]))
    return m, sets
