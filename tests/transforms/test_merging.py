import itertools

import numpy as np
import onnx
import pytest
from support.rewrites import check_rewrite, ints, parse

import clika_core as clika


def chain(source, rank, *calls, opset=17, **constants):
    """Exp, then each call on the result of the one before, written as `_`."""
    body = " ".join(f"v{n + 1} = {call.replace('_', f'v{n}')}" for n, call in enumerate(calls))
    result = f"float[{','.join('?' * rank)}] v{len(calls)}"
    lists = {name: ints(*values) for name, values in constants.items()}
    return parse(f"(float[{source}] x) => ({result}) {{ v0 = Exp(x) {body} }}", opset, **lists)


SWAP = ("Reshape(_, a)", "Transpose<perm=[0,2,1]>(_)", "Reshape(_, b)")
CASES = {
    "two transposes": (chain("N,3,4", 3, "Transpose<perm=[1,0,2]>(_)", "Transpose<perm=[0,2,1]>(_)"), "Transpose"),
    "inverse transposes": (chain("N,3,4", 3, "Transpose<perm=[1,2,0]>(_)", "Transpose<perm=[2,0,1]>(_)"), ""),
    "a cycle twice": (chain("3,3,3", 3, "Transpose<perm=[1,2,0]>(_)", "Transpose<perm=[1,2,0]>(_)"), "Transpose"),
    "two reversals": (chain("N,3,4", 3, "Transpose(_)", "Transpose(_)"), ""),
    "a reversal and a transpose": (chain("N,3,4", 3, "Transpose(_)", "Transpose<perm=[1,0,2]>(_)"), "Transpose"),
    "a transpose with joined batches": (chain("2,3,4,5", 4, *SWAP, a=(-1, 4, 5), b=(2, 3, 5, 4)), "Transpose"),
    "batches parted otherwise": (
        chain("2,3,4,5", 4, *SWAP, a=(-1, 4, 5), b=(3, 2, 5, 4)),
        "Reshape Transpose Reshape",
    ),
    "other axes joined": (chain("2,3,4,5", 4, *SWAP, a=(2, 12, 5), b=(2, 3, 5, 4)), "Reshape Transpose Reshape"),
    "two reshapes": (chain("N,12", 3, "Reshape(_, a)", "Reshape(_, b)", a=(-1, 6), b=(-1, 3, 4)), "Reshape"),
    "a reshape and back": (chain("N,12", 2, "Reshape(_, a)", "Flatten(_)", a=(0, 3, 4)), ""),
    "a zero copies the middle size": (
        chain("N,12", 3, "Reshape(_, a)", "Reshape(_, b)", a=(-1, 4), b=(0, 2, 2)),
        "Reshape",
    ),
    "a zero among dynamic sizes": (
        chain("N,M,4", 3, "Unsqueeze(_, a)", "Reshape(_, b)", a=(0,), b=(0, 0, -1)),
        "Unsqueeze Reshape",
    ),
    "unsqueeze and squeeze": (chain("N,M", 2, "Unsqueeze(_, a)", "Squeeze(_, a)", a=(1,)), ""),
    "a squeeze of every unit axis": (chain("1,4", 1, "Unsqueeze(_, a)", "Squeeze(_)", a=(2,)), "Reshape"),
    "two unsqueezes": (chain("N,M", 6, "Unsqueeze(_, a)", "Unsqueeze(_, b)", a=(-1, 1), b=(3, -6)), "Unsqueeze"),
    "two old unsqueezes": (chain("N,M", 4, "Unsqueeze<axes=[1]>(_)", "Unsqueeze<axes=[1]>(_)", opset=11), "Unsqueeze"),
    "slices of two axes": (
        chain("N,5,6", 3, "Slice(_, a, b, c)", "Slice(_, b, a, d, d)", a=(1,), b=(4,), c=(1,), d=(-1,)),
        "Slice",
    ),
    "slices of one axis, spelt twice": (
        chain("N,5,6", 3, "Slice(_, a, b, c)", "Slice(_, a, b, d)", a=(1,), b=(4,), c=(2,), d=(-1,)),
        "Slice Slice",
    ),
    "old slices": (
        chain("4,5", 2, "Slice<starts=[1], ends=[3]>(_)", "Slice<starts=[2], ends=[9], axes=[1]>(_)", opset=9),
        "Slice",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_merging(name):
    model, expected = CASES[name]
    check_rewrite(model, f"Exp {expected}".strip())


def test_a_value_in_the_middle_stays_for_its_other_readers():
    text = "(float[2,3,4] x) => (float[3,2,4] t, float[4,2,3] y) { t = Transpose<perm=[1,0,2]>(x) y = Transpose(t) }"
    check_rewrite(parse(text), "Transpose Transpose")


def casts(*types):
    codes = [onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in types]
    first, _, last = (onnx.TensorProto.DataType.Name(code).lower() for code in codes)
    return parse(f"({first}[N] x) => ({last}[N] y) {{ m = Cast<to={codes[1]}>(x) y = Cast<to={codes[2]}>(m) }}")


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        ("float32 float64 float32", "Identity"),
        ("bool float32 bool", "Identity"),
        ("int32 int64 uint8", "Cast"),
        ("uint8 float32 int32", "Cast"),
        ("int32 float64 float32", "Cast"),
        ("float32 float16 float32", "Cast Cast"),
        ("float32 int32 float32", "Cast Cast"),
        ("float32 bool float32", "Cast Cast"),
        ("int32 uint8 int32", "Cast Cast"),
        ("int8 uint16 int32", "Cast Cast"),
        ("int32 float32 int32", "Cast Cast"),
    ],
)
def test_casts(types, expected):
    check_rewrite(casts(*types.split()), expected, sizes=(40,))


def test_every_chain_of_casts_keeps_its_result():
    types = ("bool", "int8", "uint8", "int32", "int64", "float16", "float32", "float64")
    numbers = np.array([0, 1, -1, 0.3, -2.75, 127, 200, 2049, 2**24 + 1, -(2**31), 1e-9])
    for source, middle in itertools.permutations(types, 2):
        with np.errstate(all="ignore"):
            x = numbers.astype(source)
        for target in (source, "int8", "float16"):
            model = casts(source, middle, target)
            found, wanted = (clika.load(model, optimize=on, jit=False).run([x])[0] for on in (True, False))
            np.testing.assert_array_equal(found, wanted, f"{source} {middle} {target}", strict=True)
