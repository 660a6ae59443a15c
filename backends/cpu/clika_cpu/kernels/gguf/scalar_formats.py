"""The formats that store one code for each weight."""

import numpy as np

from clika_core.backend import Array
from clika_cpu.kernels.gguf.blocks import Formats, groupwise, scaled, split

formats = Formats()

NONLINEAR_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
# float4e2m1, doubled so that the scales can be halved, which keeps the largest of them finite.
DOUBLED_FLOAT4 = np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]).reshape(-1)


@formats.add("q1_0", 128, "f2, 16u1")
def q1_0(scale: Array, codes: Array) -> Array:
    return np.where(split(codes, 1), scale, -scale)


@formats.add("q2_0", 64, "f2, 16u1")
def q2_0(scale: Array, codes: Array) -> Array:
    return scaled(scale, split(codes, 2) - 1)


@formats.add("q4_0", 32, "f2, 16u1")
def q4_0(scale: Array, codes: Array) -> Array:
    return scaled(scale, split(codes, 4, lanes=16) - 8)


@formats.add("q4_1", 32, "f2, f2, 16u1")
def q4_1(scale: Array, offset: Array, codes: Array) -> Array:
    return scaled(scale, split(codes, 4, lanes=16)) + offset


@formats.add("q5_0", 32, "f2, 4u1, 16u1")
def q5_0(scale: Array, high: Array, low: Array) -> Array:
    return scaled(scale, 16 * split(high, 1) + split(low, 4, lanes=16) - 16)


@formats.add("q5_1", 32, "f2, f2, 4u1, 16u1")
def q5_1(scale: Array, offset: Array, high: Array, low: Array) -> Array:
    return scaled(scale, 16 * split(high, 1) + split(low, 4, lanes=16)) + offset


@formats.add("q8_0", 32, "f2, 32i1")
@formats.add("q8_k", 256, "f4, 256i1, 16i2")
def q8_0(scale: Array, codes: Array, *_sums: Array) -> Array:
    return scaled(scale, codes)


@formats.add("q8_1", 32, "f2, f2, 32i1")
def q8_1(scale: Array, _sum: Array, codes: Array) -> Array:
    return scaled(scale, codes)


@formats.add("q2_k", 256, "16u1, 64u1, f2, f2")
def q2_k(groups: Array, codes: Array, scale: Array, offset: Array) -> Array:
    return groupwise(np.subtract, scaled(scale, groups % 16, split(codes, 2, lanes=32)), scaled(offset, groups // 16))


@formats.add("q3_k", 256, "32u1, 64u1, 8u1, 4u1, f2")
def q3_k(high: Array, low: Array, groups_low: Array, groups_high: Array, scale: Array) -> Array:
    groups = 16 * split(groups_high, 2, lanes=4) + split(groups_low, 4, lanes=8) - 32
    return scaled(scale, groups, 4 * split(high, 1, lanes=32) + split(low, 2, lanes=32) - 4)


def _eight_groups(scale: Array, offset: Array, heads: Array, tails: Array, codes: Array) -> Array:
    """Each group has a 6-bit scale and offset. Those of the last four keep their top bits in the first four's bytes."""
    first, last = heads % 64, 16 * (heads // 64) + split(tails, 4, lanes=4)
    scales, offsets = np.hstack([first[:, :4], last[:, :4]]), np.hstack([first[:, 4:], last[:, 4:]])
    return groupwise(np.subtract, scaled(scale, scales, codes), scaled(offset, offsets))


@formats.add("q4_k", 256, "f2, f2, 8u1, 4u1, 128u1")
def q4_k(scale: Array, offset: Array, heads: Array, tails: Array, codes: Array) -> Array:
    return _eight_groups(scale, offset, heads, tails, split(codes, 4, lanes=32))


@formats.add("q5_k", 256, "f2, f2, 8u1, 4u1, 32u1, 128u1")
def q5_k(scale: Array, offset: Array, heads: Array, tails: Array, high: Array, low: Array) -> Array:
    return _eight_groups(scale, offset, heads, tails, 16 * split(high, 1, lanes=32) + split(low, 4, lanes=32))


@formats.add("q6_k", 256, "128u1, 64u1, 16i1, f2")
def q6_k(low: Array, high: Array, groups: Array, scale: Array) -> Array:
    return scaled(scale, groups, 16 * split(high, 2, lanes=32) + split(low, 4, lanes=64) - 32)


@formats.add("iq4_nl", 32, "f2, 16u1")
def iq4_nl(scale: Array, codes: Array) -> Array:
    return scaled(scale, NONLINEAR_LEVELS[split(codes, 4, lanes=16)])


@formats.add("iq4_xs", 256, "f2, 2u1, 4u1, 128u1")
def iq4_xs(scale: Array, groups_high: Array, groups_low: Array, codes: Array) -> Array:
    return iq4_nl(scaled(scale, 16 * split(groups_high, 2) + split(groups_low, 4) - 32), codes)


def _ternary_digits(octets: Array, count: int) -> Array:
    """A byte is a fraction of 256, whose leading digits in base 3 are the codes."""
    return (octets[:, None] * 3 ** np.arange(1, count + 1)[:, None] // 256 % 3).reshape(len(octets), -1)


@formats.add("tq1_0", 256, "32u1, 16u1, 4u1, f2")
def tq1_0(first: Array, second: Array, third: Array, scale: Array) -> Array:
    return scaled(scale, np.hstack([*map(_ternary_digits, (first, second, third), (5, 5, 4))]) - 1)


@formats.add("tq2_0", 256, "64u1, f2")
def tq2_0(codes: Array, scale: Array) -> Array:
    return scaled(scale, split(codes, 2, lanes=32) - 1)


@formats.add("mxfp4", 32, "u1, 16u1")
def mxfp4(exponent: Array, codes: Array) -> Array:
    return scaled(np.ldexp(0.5, exponent - 127), DOUBLED_FLOAT4[split(codes, 4, lanes=16)])


@formats.add("nvfp4", 64, "4u1, 32u1")
def nvfp4(groups: Array, codes: Array) -> Array:
    """The scales are float8e4m3 without a sign, and the code of NaN means zero."""
    exponent, fraction = groups // 8 % 16, groups % 8 / 8
    scales = np.where(groups == 127, 0, np.ldexp(fraction + (exponent > 0), np.maximum(exponent, 1) - 7))
    return scaled(scales / 2, DOUBLED_FLOAT4[split(codes, 4, lanes=8)])
