"""The formats in which a code picks four or eight weights from a fixed table, kept in grids.npz."""

import functools
from pathlib import Path

import numpy as np

from clika_core.backend import Array
from clika_cpu.kernels.gguf.blocks import Formats, groupwise, scaled, split

formats = Formats()


@functools.cache
def _grid(name: str) -> Array:
    with np.load(Path(__file__).with_name("grids.npz")) as grids:
        return grids[name]


def _points(grid: str, codes: Array) -> Array:
    return _grid(grid)[codes].reshape(len(codes), -1)


def _signed(values: Array, sign_bytes: Array) -> Array:
    return np.where(split(sign_bytes, 1), -values, values)


def _with_parity(seven_signs: Array) -> Array:
    """The eighth sign is not stored: it makes the number of negative weights even."""
    return seven_signs + 128 * (np.bitwise_count(seven_signs) % 2)


def _group_words(scale: Array, step: float, words: Array, points: Array) -> Array:
    """Each word holds the signs of 32 weights and, in its top four bits, their scale."""
    values = scaled(scale, ((words >> 28 & 15) + 0.5) * step, points)
    return _signed(values, _with_parity(split(words, 7, width=28)))


@formats.add("iq2_xxs", 256, "f2, 16i4")
def iq2_xxs(scale: Array, words: Array) -> Array:
    return _group_words(scale, 0.25, words[:, 1::2], _points("iq2_xxs", split(words[:, ::2], 8, width=32)))


@formats.add("iq2_xs", 256, "f2, 32u2, 8u1")
def iq2_xs(scale: Array, words: Array, groups: Array) -> Array:
    values = scaled(scale, (split(groups, 4) + 0.5) / 4, _points("iq2_xs", words % 512))
    return _signed(values, _with_parity(words // 512))


@formats.add("iq2_s", 256, "f2, 32u1, 32u1, 8u1, 8u1")
def iq2_s(scale: Array, low: Array, signs: Array, high: Array, groups: Array) -> Array:
    return _signed(scaled(scale, (split(groups, 4) + 0.5) / 4, _points("iq2_s", 256 * split(high, 2) + low)), signs)


@formats.add("iq3_xxs", 256, "f2, 64u1, 8i4")
def iq3_xxs(scale: Array, codes: Array, words: Array) -> Array:
    return _group_words(scale, 0.5, words, _points("iq3_xxs", codes))


@formats.add("iq3_s", 256, "f2, 64u1, 8u1, 32u1, 4u1")
def iq3_s(scale: Array, low: Array, high: Array, signs: Array, groups: Array) -> Array:
    return _signed(scaled(scale, 2 * split(groups, 4) + 1, _points("iq3_s", 256 * split(high, 1) + low)), signs)


def _shifted_ternary(scale: Array, groups: Array, codes: Array, downward: Array) -> Array:
    return scaled(scale, 2 * groups + 1, groupwise(np.add, _points("iq1", codes), np.where(downward, -0.125, 0.125)))


@formats.add("iq1_s", 256, "f2, 32u1, 8u2")
def iq1_s(scale: Array, low: Array, words: Array) -> Array:
    return _shifted_ternary(scale, words >> 12 & 7, 256 * split(words, 3, width=12) + low, words >> 15)


@formats.add("iq1_m", 256, "32u1, 16u1, 4u2")
def iq1_m(low: Array, high: Array, words: Array) -> Array:
    """The block's float16 scale is spread over the top four bits of the four words."""
    scale = ((words >> 12) @ 16 ** np.arange(4)[:, None]).astype(np.uint16).view(np.float16)
    nibbles = split(high, 4)
    return _shifted_ternary(scale, split(words, 3, width=12), 256 * (nibbles % 8) + low, nibbles // 8)
