"""Indices that come from data are checked, and a gather converts only the rows that it picks."""

import numpy as np
import pytest
from support.jit.cases import BF16, Case, byte_weights, fed, integers, normal, weights
from support.jit.families import few_bits
from support.jit.guards import HOST, TARGETS, compiling_for
from support.models import INVALID, refused

from clika_core._compiler.weights import WeightStore


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("text", "shape", "indices", "bad"),
    [
        ("y = Gather(a, i)", (5, 20), [0, 5], 5),
        ("y = Gather(a, i)", (1, 20), [0, 1], 1),
        ("y = Gather<axis=1>(a, i)", (3, 7), [*[0] * 18, -8], -8),
        ("t = Neg(a) y = Gather(t, i)", (50, 3), [2**62, 0], 2**62),
        ("y = GatherElements(a, i)", (4, 2), [[0, -(2**63)]], -(2**63)),
        ("y = GatherND(a, i)", (4, 2, 3), [[3, 1], [3, 2]], 2),
    ],
)
def test_an_index_out_of_range_is_refused(target, text, shape, indices, bad):
    case = Case(text, a=normal(*shape), i=fed(indices))
    with compiling_for(TARGETS[target]), refused(INVALID, f"Gather.*index {bad} is out of range"):
        case.compiled(dynamic=False, threads=2)


@pytest.mark.parametrize(
    ("conversion", "table"),
    [
        ("DequantizeLinear<axis=0>(table, by_row)", byte_weights(1000, 64)),
        ("DequantizeLinear<axis=1>(table, by_column)", byte_weights(1000, 64)),
        ("DequantizeLinear<axis=1, block_size=16>(table, by_block)", byte_weights(1000, 64)),
        ("Cast<to=1>(table)", weights(1000, 64, dtype=np.float16)),
    ],
)
def test_a_converted_table_is_never_stored(conversion, table):
    scales = {"by_row": weights(1000), "by_column": weights(64), "by_block": weights(1000, 4)}
    case = Case(f"t = {conversion} y = Gather(t, i)", i=integers(-1000, 999, "B", "M"), table=table, **scales)
    programs = []
    with compiling_for(HOST, lambda program, partition: programs.append(program)):
        case.check(dynamic=True)
    assert {len(program.steps()) for program in programs} == {1}


@pytest.mark.parametrize("target", ["host", "avx2"])
@pytest.mark.parametrize("rows", [2100, 2160])
@pytest.mark.parametrize("exact_in", [np.float32, np.float16, BF16], ids=["float32", "float16", "bfloat16"])
def test_a_tied_embedding_is_held_once(exact_in, rows, target, monkeypatch):
    table = weights(rows, 130, dtype=exact_in).astype(np.float32)
    text = "y = Gather(table, i) t = Transpose(table) y1 = MatMul(y, t)"
    case, held = Case(text, i=integers(-rows, rows - 1, "B", "N"), table=table, tolerance=4), []
    resident = WeightStore.resident
    monkeypatch.setattr(WeightStore, "resident", lambda store, array: held.append(array) or resident(store, array))
    with compiling_for(TARGETS[target]):
        case.compiled(dynamic=True)
        assert len({array.ctypes.data for array in held if array.size >= table.size}) == 1
        case.check(dynamic=True, threads=(1, 3))


@pytest.mark.parametrize(("bits", "zeros", "scale_type"), [(4, False, BF16), (8, True, np.float32)])
def test_a_tied_table_of_codes_is_held_once(bits, zeros, scale_type, monkeypatch):
    rows, width = 16400, 128
    parts = few_bits(bits, 32, width, rows, zeros=zeros, scale_type=scale_type).constants
    parts["s"], others, held = parts["s"].reshape(rows, -1), "s, z" if zeros else "s", []
    text = f"""table = Reshape(w, shape)
        y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=32>(table, i, {others})
        y1 = com.microsoft.MatMulNBits<K={width}, N={rows}, bits={bits}, block_size=32>(y, w, {others})"""
    case = Case(text, i=integers(-rows, rows - 1, "B", "H"), shape=[rows, -1], tolerance=4, **parts)
    resident = WeightStore.resident
    monkeypatch.setattr(WeightStore, "resident", lambda store, array: held.append(array) or resident(store, array))
    with compiling_for(HOST):
        case.compiled(dynamic=True)
        sizes = {array.ctypes.data: array.nbytes for array in held}
        assert sum(sizes.values()) < parts["w"].nbytes + (1.6 if zeros else 0.6) * parts["s"].nbytes
        case.check(dynamic=True, threads=(1, 3))
