"""The edges of operators, where a kernel that is right on common inputs goes wrong."""

import numpy as np
from numpy.random import Generator

from clika_core.conformance._suites.field.building import F32, F64, I64, Example, case, grid, ints, model
from clika_core.conformance._suites.field.formulas import conv2d, requantize, saturate, softmax

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


@case
def slice_backwards_with_extreme_bounds(rng: Generator) -> Example:
    m = model(
        """g (float[2,7] x, int64[1] start, int64[1] end, int64[1] step) => (float[2,N] y) {
            y = Slice(x, start, end, axis, step)
        }""",
        axis=ints(-1),
    )
    x = np.arange(14, dtype=F32).reshape(2, 7)
    bounds = [(-1, INT64_MIN, -1), (INT64_MAX, 0, -3), (5, -8, -2), (2, 4, -1)]
    return m, [([x, [start], [end], [step]], [x[:, start:end:step]]) for start, end, step in bounds]


@case
def integer_div_and_mod_signs(rng: Generator) -> Example:
    a = np.array([13, -13, 13, -13, -1, 0, -20, 3], np.int32)
    b = np.array([4, 4, -4, -4, 9, -2, 5, -10], np.int32)
    m = model(
        """g (int32[8] a, int32[8] b) => (int32[8] quotient, int32[8] remainder, int32[8] folded) {
            quotient = Div(a, b)
            remainder = Mod(a, b)
            constant_quotient = Div(ca, cb)
            folded = Add(constant_quotient, b)
        }""",
        ca=a,
        cb=b,
    )
    toward_zero = np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))
    return m, [([a, b], [toward_zero, a % b, toward_zero + b])]


@case
def int64_stays_exact_beyond_double(rng: Generator) -> Example:
    m = model(
        """g (int64[4] a, int64[4] b)
                => (int64[4] added, int64[4] remainder, bool[4] above, int64[1] total, int64[4] folded) {
            added = Add(a, b)
            remainder = Mod(a, prime)
            above = Greater(a, b)
            total = ReduceSum(a)
            third = Div(huge, three)
            folded = Sub(third, b)
        }""",
        prime=I64(1_000_003),
        huge=I64(2**61 + 11),
        three=I64(3),
    )
    a, b = ints(2**53 + 1, 2**60 + 7, 2**33 + 5, 2**24 + 2), ints(2**53, 2**60 + 8, 6, 2**24 + 1)
    return m, [([a, b], [a + b, a % 1_000_003, a > b, a.sum(keepdims=True), (2**61 + 11) // 3 - b])]


@case
def attention_with_fully_masked_row(rng: Generator) -> Example:
    # Masking with -inf gives NaN, which this graph turns into zeros; a finite fill gives equal weights.
    m = model(
        """g (float[1,2,4,8] q, float[1,2,4,8] k, float[1,2,4,8] v, bool[1,1,4,4] keep)
                => (float[1,2,4,8] zeroed, float[1,2,4,8] averaged) {
            kt = Transpose<perm=[0,1,3,2]>(k)
            dots = MatMul(q, kt)
            scores = Mul(dots, scale)
            bias = Where(keep, zero, minus_inf)
            hard = Add(scores, bias)
            p = Softmax<axis=-1>(hard)
            undefined = IsNaN(p)
            cleaned = Where(undefined, zero, p)
            zeroed = MatMul(cleaned, v)
            soft = Where(keep, scores, lowest)
            p2 = Softmax<axis=-1>(soft)
            averaged = MatMul(p2, v)
        }""",
        scale=F32(0.25),
        zero=F32(0),
        minus_inf=F32(-np.inf),
        lowest=np.finfo(F32).min,
    )
    q, k, v = (grid(rng, 1, 2, 4, 8) for _ in range(3))
    keep = np.tril(np.ones((1, 1, 4, 4), bool))
    keep[..., 0] = False  # left padding: the first query may look at nothing
    scores = q @ k.swapaxes(2, 3) * 0.25
    zeroed = np.nan_to_num(softmax(np.where(keep, scores, -np.inf))) @ v
    averaged = softmax(np.where(keep, scores, np.finfo(F32).min)) @ v
    return m, [([q, k, v, keep], [zeroed, averaged])]


@case
def softmax_opset11_flattens_trailing_axes(rng: Generator) -> Example:
    m = model(
        """g (float[2,3,2,4] x) => (float[2,3,2,4] by_default, float[2,3,2,4] logs) {
            by_default = Softmax(x)
            logs = LogSoftmax<axis=2>(x)
        }""",
        opset=11,
    )
    x = grid(rng, 2, 3, 2, 4)
    return m, [([x], [softmax(x.reshape(2, 24)).reshape(x.shape), np.log(softmax(x.reshape(6, 8))).reshape(x.shape)])]


@case
def conv_auto_pad_uses_dilated_kernel(rng: Generator) -> Example:
    w = grid(rng, 3, 2, 3, 2)
    m = model(
        """g (float[1,2,H,W] x) => (float[1,3,P,Q] upper, float[1,3,P,Q] lower) {
            upper = Conv<auto_pad="SAME_UPPER", dilations=[2,3], strides=[2,1]>(x, w)
            lower = Conv<auto_pad="SAME_LOWER", dilations=[2,3], strides=[2,1]>(x, w)
        }""",
        w=w,
    )
    sets = []
    for size in ((8, 6), (7, 5)):
        x = grid(rng, 1, 2, *size)
        total = [(-(-n // s) - 1) * s + span - n for n, s, span in zip(size, (2, 1), (5, 4), strict=True)]
        less, more = [t // 2 for t in total], [t - t // 2 for t in total]
        sets.append(([x], [conv2d(x, w, (2, 1), pads, (2, 3)) for pads in (less + more, more + less)]))
    return m, sets


@case
def quantize_rounds_ties_before_zero_point(rng: Generator) -> Example:
    # With an odd zero point, rounding after adding it sends every tie the other way.
    m = model(
        """g (float[21] x) => (uint8[21] unsigned, int8[21] signed) {
            unsigned = QuantizeLinear(x, scale, uz)
            signed = QuantizeLinear(x, scale, sz)
        }""",
        scale=F32(0.125),
        uz=np.uint8(101),
        sz=np.int8(-7),
    )
    steps = np.concatenate([np.arange(-8, 9) + 0.5, [-500, 500, 134.5, -101.5]])
    return m, [([steps / 8], [saturate(np.rint(steps) + 101, np.uint8), saturate(np.rint(steps) - 7, np.int8)])]


@case
def qlinearconv_per_channel_zero_points(rng: Generator) -> Example:
    x = rng.integers(60, 200, (1, 2, 4, 4)).astype(np.uint8)
    wz, ws = np.array([40, 128, 201], np.uint8), np.array([1 / 64, 1 / 32, 1 / 128], F32)
    centred = rng.integers(-40, 41, (3, 2, 2, 2))
    b, ys, yz = np.array([300, -700, 50], np.int32), F32(0.31), np.uint8(117)
    m = model(
        """g (uint8[1,2,4,4] x) => (uint8[1,3,4,3] y) {
            y = QLinearConv<pads=[1,0,0,0]>(x, xs, xz, w, ws, wz, ys, yz, b)
        }""",
        xs=F32(1 / 16),
        xz=np.uint8(131),
        w=(centred + wz[:, None, None, None]).astype(np.uint8),
        ws=ws,
        wz=wz,
        ys=ys,
        yz=yz,
        b=b,
    )
    sums = conv2d(x.astype(F64) - 131, centred, pads=(1, 0, 0, 0)) + b[:, None, None]
    return m, [([x], [requantize(sums * ws[:, None, None] / 16, ys, yz)])]


@case
def matmulinteger_full_range_does_not_saturate(rng: Generator) -> Example:
    # Two neighbouring products add up to more than 16 bits can hold.
    w = rng.choice(np.array([-128, -127, 126, 127], np.int8), (32, 5))
    w[:, 0], w[:, 1] = 127, -128
    m = model(
        """g (uint8[M,32] x) => (int32[M,5] y) {
            y = MatMulInteger(x, w, xz, wz)
        }""",
        w=w,
        xz=np.uint8(3),
        wz=np.int8(-9),
    )
    inputs = [rng.integers(240, 256, (rows, 32)).astype(np.uint8) for rows in (1, 6)]
    return m, [([x], [(x.astype(I64) - 3) @ (w.astype(I64) + 9)]) for x in inputs]


@case
def reductions_over_empty_axis(rng: Generator) -> Example:
    m = model(
        """g (float[2,N] x) => (float[2] total, float[2,1] product, float[2] largest, float[2] smallest) {
            total = ReduceSum<keepdims=0>(x, axis)
            product = ReduceProd(x, axis)
            largest = ReduceMax<keepdims=0>(x, axis)
            smallest = ReduceMin<keepdims=0>(x, axis)
        }""",
        opset=20,
        axis=ints(1),
    )
    return m, [
        ([x], [x.sum(1), x.prod(1, keepdims=True), x.max(1, initial=-np.inf), x.min(1, initial=np.inf)])
        for x in (grid(rng, 2, 3), grid(rng, 2, 0))
    ]


@case
def topk_ties_prefer_lower_index(rng: Generator) -> Example:
    m = model(
        """g (float[3,40] x) => (float[3,18] high, int64[3,18] high_at, float[3,18] low, int64[3,18] low_at) {
            high, high_at = TopK(x, k)
            low, low_at = TopK<largest=0>(x, k)
        }""",
        k=ints(18),
    )
    x = rng.integers(-1, 3, (3, 40)).astype(F32)
    x[2] = 5
    high_at, low_at = (np.argsort(key, axis=1, kind="stable")[:, :18] for key in (-x, x))
    return m, [([x], [np.take_along_axis(x, high_at, 1), high_at, np.take_along_axis(x, low_at, 1), low_at])]


@case
def layernorm_with_large_mean(rng: Generator) -> Example:
    # mean(x*x) - mean(x)**2 loses the variance of these rows in float32.
    gain, shift = np.abs(grid(rng, 64)) + 1, np.full(64, 0.25, F32)
    m = model(
        """g (float[3,64] x) => (float[3,64] y) {
            y = LayerNormalization(x, gain, shift)
        }""",
        gain=gain,
        shift=shift,
    )
    spread = rng.permutation(np.repeat([-3, -2, 2, 3], 16))
    x = np.stack([3001.5 + spread, -2750.25 - spread, np.full(64, 1777.0)])
    d = x - x.mean(1, keepdims=True)
    return m, [([x], [d / np.sqrt((d * d).mean(1, keepdims=True) + 1e-5) * gain + shift])]
