"""Half-precision models take the kernels of their float32 twins, and their large weights are never widened whole."""

import tracemalloc

import numpy as np
import pytest
from support.accelerators import opened
from support.models import parse

import clika_core as clika

OPSETS = '"": 21, "com.microsoft": 1'


def normal(*shape, scale=1.0):
    return (np.random.default_rng(len(shape)).normal(size=shape) * scale).astype(np.float16)


def twins(text, **constants):
    """The model in float16, and in float32 with the same numbers."""
    wide = {name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in constants.items()}
    text32 = text.replace("float16", "float").replace("to=10", "to=1")
    return parse(text, opsets=OPSETS, **constants), parse(text32, opsets=OPSETS, **wide)


def run_twins(models, inputs, tolerance=2**-10, **options):
    """Holds the outputs against each other, and returns the kernels of each run."""
    kernels, outputs = [], []
    for model, dtype in zip(models, (np.float16, np.float32), strict=True):
        with clika.load(model, **options) as graph:
            given = [x.astype(dtype) if x.dtype == np.float16 else x for x in inputs]
            outputs.append(graph.run(given)[0])
            kernels.append({node.op_type: node.kernel for node in graph.placement_report() if node.op_type != "Cast"})
    assert outputs[0].dtype == np.float16
    np.testing.assert_allclose(*outputs, rtol=0, atol=tolerance * abs(outputs[1]).max())
    return kernels


SOFTMAXES = {
    "plain": "p = Softmax(m)",
    "in float32": "w = Cast<to=1>(m) e = Softmax(w) p = Cast<to=10>(e)",
    "converted": "w = Cast<to=10>(m) e = Softmax(w) p = Cast<to=10>(e)",
    "guarded": "w = Cast<to=1>(m) e = Softmax(w) h = Cast<to=10>(e) n = IsNaN(h) p = Where(n, zero, h)",
    "after a blocked operator": "w = Cast<to=1>(m) f = Max(w, floor) h = Cast<to=10>(f) p = Softmax(h)",
}


@pytest.mark.parametrize("softmax", SOFTMAXES)
def test_attention_fuses(softmax):
    models = twins(
        f"""g (float16[2, T, 16] q, float16[2, T, 16] k, float16[2, T, 16] v, float16[T, T] mask)
            => (float16[2, T, 16] y) {{
            t = Transpose<perm=[0, 2, 1]>(k) r = MatMul(q, t) s = Mul(r, scale) m = Add(s, mask)
            {SOFTMAXES[softmax]} y = MatMul(p, v) }}""",
        scale=np.float16(0.25),
        zero=np.float16(0),
        floor=np.float32(-1e4),
    )
    x = normal(3, 2, 40, 16)
    half, _ = run_twins(models, [*x, np.triu(np.full((40, 40), -1e4, np.float16), 1)], tolerance=2**-8)
    assert "attention" in half["Softmax"]


LAYERS = {
    "MatMul": ("y = MatMul(x, w)", (3, 160), {"w": normal(160, 128)}),
    "Gemm": ("y = Gemm<transB=1>(x, w, b)", (3, 160), {"w": normal(128, 160), "b": normal(128)}),
    "Conv": ("y = Conv(x, w, b)", (1, 48, 6, 6), {"w": normal(48, 48, 3, 3), "b": normal(48)}),
    "ConvTranspose": ("y = ConvTranspose<strides=[2, 2]>(x, w)", (1, 48, 3, 3), {"w": normal(48, 48, 3, 3)}),
    "LSTM": (
        "y = LSTM<hidden_size=80>(x, w, r)",
        (3, 1, 64),
        {"w": normal(1, 320, 64, scale=0.1), "r": normal(1, 320, 80, scale=0.1)},
    ),
    "MatMulNBits": (
        "y = com.microsoft.MatMulNBits<K=1024, N=288, block_size=16>(x, w, s)",
        (2, 1024),
        {"w": np.random.default_rng(0).integers(0, 256, (288, 64, 8), np.uint8), "s": normal(288, 64, scale=0.1)},
    ),
    "Concat": ("c = Concat<axis=0>(w, x) y = Mul(c, c)", (3, 128), {"w": normal(160, 128)}),
    "weights from arithmetic": ("s = Mul(w, w) y = MatMul(x, s)", (3, 160), {"w": normal(160, 128)}),
}


def layer(name):
    nodes, shape, constants = LAYERS[name]
    return twins(f"g (float16{list(shape)} x) => (float16[] y) {{ {nodes} }}", **constants), [normal(*shape)]


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_large_weights_reach_the_same_kernels(name, jit):
    half, wide = run_twins(*layer(name), jit=jit)
    assert all(half[op_type].removesuffix(".float16") == kernel for op_type, kernel in wide.items())


@pytest.mark.parametrize("device", ["opencl", "double"])
@pytest.mark.parametrize("name", ["Gemm", "Conv"])
def test_large_weights_on_an_accelerator(name, device):
    with opened(device) as accelerator:
        run_twins(*layer(name), device=accelerator, cpu_fallback=False)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("jit", [True, False])
def test_a_tied_table_is_never_widened_whole(jit, optimize):
    table = normal(16384, 128)
    nodes = "e = Gather(table, ids) a = Relu(e) t = Transpose(table) y = MatMul(a, t)"
    model = parse(f"g (int64[N] ids) => (float16[N, 16384] y) {{ {nodes} }}", table=table)
    ids = np.int64([5, 9000])
    with clika.load(model, jit=jit, optimize=optimize) as graph:
        tracemalloc.start()
        (y,) = graph.run([ids], options=clika.ExecutionOptions(profile=True))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        read = sum(step.bytes for step in graph.executor.profile)
    assert peak < table.nbytes
    assert read < 2.5 * table.nbytes
    np.testing.assert_allclose(y, np.maximum(table[ids], 0).astype(np.float64) @ table.T, rtol=1e-3, atol=1e-4)


def test_a_loop_with_large_weights_is_compiled():
    nodes, shape, constants = LAYERS["LSTM"]
    models = twins(
        f"""g (float16{list(shape)} x) => (float16[] z) {{
            z = Loop(two, yes) <body = b (int64 i, bool c) => (bool d, float16[] y) {{
                d = Identity(c) {nodes} }}> }}""",
        two=np.array(2),
        yes=np.array(True),
        **constants,
    )
    half, _ = run_twins(models, [normal(*shape)])
    assert half["Loop"].startswith("jit:")


def test_a_quantized_table_gives_unrounded_rows():
    model = parse(
        """g (int64[N] ids) => (float16[N, 32] y) {
            e = com.microsoft.GatherBlockQuantized<bits=8, block_size=32>(table, ids, scales) y = Div(e, big) }""",
        opsets=OPSETS,
        table=np.full((4, 32), 255, np.uint8),
        scales=np.full((4, 1), 2048, np.float16),
        big=np.float16(2048),
    )
    (y,) = clika.load(model).run([np.int64([1])])
    np.testing.assert_array_equal(y, np.full((1, 32), 127, np.float16), strict=True)
