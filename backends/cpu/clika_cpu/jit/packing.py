"""Weight packers: they lay constants out in the order in which the generated loops read them."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from clika_core.backend import Array, Device
from clika_cpu.jit.codegen.values import BF16, F16, F32, I8, I16, I32
from clika_cpu.jit.cook_toom import CookToom
from clika_cpu.jit.subnormals import lift
from clika_cpu.loader.memory import weight_zeros
from clika_cpu.loader.workers import usable_threads

# Smaller weights stay in cache anyway, so storing them narrower would only cost the widening.
NARROWED_BYTES = 128 << 10
PIECE_ELEMENTS = 1 << 16
SHARED_BYTES, MAX_THREADS = 1 << 20, 4


def panels(
    weights: Array,
    device: Device,
    threads: int,
    groups: int,
    vectors: int,
    lanes: int,
    depth_group: int,
    dtype: np.dtype | None,
) -> Array:
    """[*taps, depth, columns] as [groups, panels, taps, depth / depth_group, width, depth_group], padded with zeros.

    Without a `dtype`, in the smallest one that holds every weight exactly.
    """
    if dtype is None:
        dtype = narrowest(weights) if weights.nbytes >= NARROWED_BYTES else weights.dtype
    depth, columns, width = weights.shape[-2], weights.shape[-1] // groups, vectors * lanes
    taps, count, steps = weights.shape[:-2], -(-columns // width), -(-depth // depth_group)
    packed = weight_zeros((groups, count, *taps, steps, width, depth_group), dtype)

    def fill(serial: int) -> None:
        group, panel = divmod(serial, count)
        first = group * columns + panel * width
        source, target = weights[..., first : first + min(width, columns - panel * width)], packed[group, panel]
        if dtype == BF16 and depth_group == 1:
            _pair_vectors(source, target[..., 0], lanes)
        else:
            lay_out(source, target)

    fill_panels(fill, groups * count, weights.nbytes, threads)
    return packed.reshape(-1)


def lifted_panels(weights: Array, device: Device, *layout: Any) -> tuple[Array, bool]:
    """The `panels`, and whether they were multiplied by `subnormals.LIFT` for the sake of dead channels."""
    packed = panels(weights, device, *layout)
    return packed, lift(packed)


def byte_panels(
    weights: Array, device: Device, threads: int, groups: int, vectors: int, lanes: int
) -> tuple[Array, Array | None]:
    """Panels in which no two neighbours times any bytes exceed 16 bits, and the weights taken out to make it so.

    Those are int32 words: for each of [panels, vectors, steps] and for the end, where its records start; then the
    records, each a step and a vector of weights. None if nothing was taken out.
    """
    packed = panels(weights, device, threads, groups, vectors, lanes, 4, None)
    count = groups * -(-(weights.shape[-1] // groups) // (vectors * lanes))
    if not packed.size:
        return packed, None
    pairs = packed.reshape(count, -1, vectors, 2 * lanes, 2).swapaxes(1, 2)
    is_large = abs(pairs[..., 0].astype(I16) + pairs[..., 1]) > np.iinfo(I16).max // 255
    has_record = is_large.any(-1)
    if not has_record.any():
        return packed, None
    excess = np.zeros((np.count_nonzero(has_record), 2 * lanes, 2), I8)
    excess[..., 1] = pairs[has_record][..., 1] * is_large[has_record]
    pairs[..., 1][is_large] = 0
    starts = has_record.size + 1 + (lanes + 1) * np.append(0, np.cumsum(has_record))
    records = np.column_stack([has_record.nonzero()[2], excess.reshape(len(excess), -1).view(I32)])
    return packed, dense(np.append(starts, records), device, I32)


def fill_panels(fill: Callable[[int], None], count: int, size: int, threads: int) -> None:
    """Most of the time goes to the first touch of each page, so each thread takes a run of panels of its own."""
    runs = min(usable_threads(threads) if size >= SHARED_BYTES else 1, MAX_THREADS, count)
    left = set(range(runs))

    def fill_run(run: int) -> None:
        for serial in range(count * run // runs, count * (run + 1) // runs):
            fill(serial)
        left.discard(run)

    helpers = [threading.Thread(target=fill_run, args=[run], name="clika packer") for run in range(1, runs)]
    try:
        with contextlib.suppress(RuntimeError):  # The system refuses a thread, or the interpreter is exiting.
            for helper in helpers:
                helper.start()
        if runs:
            fill_run(0)
    finally:
        for helper in helpers:
            if helper.ident is not None:
                helper.join()
    for run in sorted(left):
        fill_run(run)


def narrowest(weights: Array) -> np.dtype:
    """The smallest type that holds every one of these floats exactly."""
    if weights.dtype != F32:
        return weights.dtype
    flat = weights.ravel("K")
    # Both types have zeros in these bits, so a glance is enough for most weights.
    if np.bitwise_or.reduce(flat[:256].view(np.uint32)) & 0x1FFF:
        return F32
    pieces = [flat[start : start + PIECE_ELEMENTS] for start in range(0, flat.size, PIECE_ELEMENTS)]
    if not any(np.bitwise_or.reduce(piece.view(np.uint32)) & 0xFFFF for piece in pieces):
        return BF16
    with np.errstate(over="ignore"):
        return F16 if all(np.array_equal(piece.astype(F16), piece) for piece in pieces) else F32


def lay_out(source: Array, panel: Array) -> None:
    """[..., depth, columns] into [..., steps, width, neighbours along the depth]."""
    group = panel.shape[-1]
    for phase in range(group):
        part = source[..., phase::group, :]
        panel[..., : part.shape[-2], : part.shape[-1], phase] = part


def _pair_vectors(source: Array, target: Array, lanes: int) -> None:
    """Interleave each two vectors of exact bfloat16 values; an odd one at the end stays as it is."""
    if source.shape != target.shape:
        source = np.pad(source, [(0, full - size) for full, size in zip(target.shape, source.shape, strict=True)])
    bits = source.astype(F32, copy=False).view(np.uint32)
    outer, paired = bits.shape[:-1], target.shape[-1] // (2 * lanes) * 2 * lanes
    # One contiguous copy first: numpy is several times quicker on long runs than on single vectors.
    low, high = np.moveaxis(bits[..., :paired].reshape(*outer, -1, 2, lanes), -2, 0).copy()
    low >>= 16
    low |= high
    target[..., :paired].view(np.uint32)[...] = low.reshape(*outer, -1)
    target[..., paired:].view(np.uint16)[...] = bits[..., paired:] >> 16


def winograd(
    weights: Array, device: Device, threads: int, tiles: tuple[CookToom, ...], width: int, dtype: np.dtype
) -> Array:
    """[*taps, channels, filters] as panels of the filters' transforms."""
    if any(tile.pieces > 1 for tile in tiles):
        weights = _pieces_as_channels(weights, tiles)
    matrix = functools.reduce(np.kron, (tile.filter_matrix() for tile in tiles))
    (channels, filters), group = weights.shape[-2:], 4 // dtype.itemsize
    packed = weight_zeros((-(-filters // width), len(matrix), -(-channels // group), width, group), dtype)

    def fill(serial: int) -> None:
        panel, first = packed[serial], serial * width
        part = weights[..., first : first + width].astype(np.float64, order="C").reshape(matrix.shape[1], -1)
        lay_out((matrix @ part).reshape(len(matrix), channels, -1), panel)

    fill_panels(fill, len(packed), packed.nbytes, threads)
    return packed.reshape(-1)


def _pieces_as_channels(weights: Array, tiles: tuple[CookToom, ...]) -> Array:
    rank, missing = len(tiles), ((0, t.pieces * t.taps - size) for t, size in zip(tiles, weights.shape, strict=False))
    whole = np.pad(weights, [*missing, (0, 0), (0, 0)])
    cut = whole.reshape(*(n for tile in tiles for n in (tile.pieces, tile.taps)), *weights.shape[-2:])
    taps_first = cut.transpose(*range(1, 2 * rank, 2), *range(0, 2 * rank, 2), -2, -1)
    return taps_first.reshape(*(tile.taps for tile in tiles), -1, weights.shape[-1])


def gates(weights: Array, device: Device, lanes: int, dtype: np.dtype) -> Array:
    """[directions, gates * hidden, hidden] as [directions, panels, hidden, gates, lanes]."""
    sides, _, hidden = weights.shape
    by_gate = np.pad(weights.reshape(sides, -1, hidden, hidden), [(0, 0), (0, 0), (0, -hidden % lanes), (0, 0)])
    return dense(by_gate.reshape(sides, by_gate.shape[1], -1, lanes, hidden).transpose(0, 2, 4, 1, 3), device, dtype)


def dense(weights: Array, device: Device, dtype: np.dtype) -> Array:
    packed = weight_zeros(weights.shape, dtype)
    packed[...] = weights
    return packed.reshape(-1)
