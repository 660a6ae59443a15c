"""Files that bend the specification or leave something undeclared, and whose meaning is plain all the same."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from clika_core.conformance._suites.field.building import F32, Example, case_with_variants, grid, ints, model
from clika_core.conformance._suites.field.formulas import conv2d


@case_with_variants()
def loop_with_no_trips_keeps_its_row_shape(rng: Generator) -> Iterator[tuple[str, Example]]:
    w = np.abs(grid(rng, 16, 4))
    for declared in ("float[16]", "float[width]", "float[?]", "float[]"):
        m = model(
            f"""g (float[N,16] x) => (float[N,16] rows, float[N,4] y) {{
                shape = Shape(x)
                trips = Gather(shape, zero)
                rows = Loop(trips, yes) <
                    body = b (int64 i, bool going) => (bool still_going, {declared} row) {{
                        still_going = Identity(going)
                        picked = Gather(x, i)
                        row = Tanh(picked)
                    }}
                >
                y = MatMul(rows, w)
            }}""",
            w=w,
            zero=np.int64(0),
            yes=np.True_,
        )
        inputs = [grid(rng, count, 16) for count in (3, 0, 1)]
        yield f"a row declared {declared}", (m, [([x], [np.tanh(x), np.tanh(x) @ w]) for x in inputs])


@case_with_variants()
def loop_counter_keeps_its_declared_shape(rng: Generator) -> Iterator[tuple[str, Example]]:
    m = model(
        """g (float[3,2] x) => (float[3,1,2] rows) {
            rows = Loop(trips, yes) <
                body = b (int64[1] i, bool going) => (bool still_going, float[1,2] row) {
                    still_going = Identity(going)
                    row = Gather(x, i)
                }
            >
        }""",
        trips=np.int64(3),
        yes=np.True_,
    )
    x = grid(rng, 3, 2)
    yield "a vector", (m, [([x], [x[:, None]])])


@case_with_variants()
def concat_skips_an_empty_input_of_another_shape(rng: Generator) -> Iterator[tuple[str, Example]]:
    m = model("g (float[A,P,C] past, float[B,T,D] x) => (float[B,S,D] y) { y = Concat<axis=1>(past, x) }")
    x = grid(rng, 2, 3, 8)
    yield "a dummy cache", (m, [([np.zeros(shape), x], [x]) for shape in ((2, 0, 8), (1, 0, 8), (0, 0, 0))])


@case_with_variants()
def domain_without_an_opset_import_loads(rng: Generator) -> Iterator[tuple[str, Example]]:
    x = rng.integers(0, 256, (3, 40))
    for missing in ("com.microsoft", "ai.onnx.ml"):
        m = model(
            """g (uint8[N,40] x) => (float[N,40] y) {
                same = com.microsoft.QLinearLeakyRelu<alpha=1.0>(x, scale, zero, scale, zero)
                real = DequantizeLinear(same, scale, zero)
                y = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(real)
            }""",
            opset=13,
            scale=F32(0.5),
            zero=np.uint8(128),
        )
        m.opset_import.remove(next(entry for entry in m.opset_import if entry.domain == missing))
        yield f"no import of {missing}", (m, [([x], [x - 130])])


@case_with_variants()
def initializer_listed_twice_loads(rng: Generator) -> Iterator[tuple[str, Example]]:
    w, x = grid(rng, 8, 8), grid(rng, 3, 8)
    m = model("g (float[N,8] x) => (float[N,8] y) { once = MatMul(x, w)  y = MatMul(once, w) }", w=w)
    m.graph.initializer.append(m.graph.initializer[0])
    yield "equal contents", (m, [([x], [x @ w @ w])])


@case_with_variants()
def empty_auto_pad_means_not_set(rng: Generator) -> Iterator[tuple[str, Example]]:
    x, w = grid(rng, 1, 4, 8, 8), grid(rng, 6, 4, 3, 3)
    tiles, window = x.reshape(1, 4, 4, 2, 4, 2), 'auto_pad="", kernel_shape=[2,2], strides=[2,2]'
    nodes = {
        f"MaxPool<{window}>(x)": tiles.max((3, 5)),
        f"AveragePool<{window}>(x)": tiles.mean((3, 5)),
        'Conv<auto_pad="">(x, w)': conv2d(x, w),
    }
    for node, y in nodes.items():
        yield node, (model(f"g (float[1,4,8,8] x) => (float[1,C,H,W] y) {{ y = {node} }}", opset=11, w=w), [([x], [y])])


@case_with_variants()
def one_scale_of_dynamic_length_is_per_tensor(rng: Generator) -> Iterator[tuple[str, Example]]:
    for shape in ([5], [2, 5]):
        m = model(f"g (float{shape} x, float[K] scale) => (uint8{shape} y) {{ y = QuantizeLinear(x, scale) }}")
        yield f"shape {shape}", (m, [([np.full(shape, 0.7), [0.1]], [np.full(shape, 7)])])


@case_with_variants()
def early_experimental_operators_run(rng: Generator) -> Iterator[tuple[str, Example]]:
    x = grid(rng, 1, 3, 8, 8).astype(np.float64)
    standardized = (x - x.mean((2, 3), keepdims=True)) / x.std((2, 3), keepdims=True)
    nodes = {
        "ImageScaler<scale=0.5, bias=[1.0, 2.0, 3.0]>(x)": x / 2 + np.reshape([1, 2, 3], (3, 1, 1)),
        "Crop<border=[1,2,1,2]>(x)": x[..., 2:-2, 1:-1],
        "Affine<alpha=2.0, beta=1.0>(x)": 2 * x + 1,
        "ScaledTanh<alpha=2.0, beta=0.5>(x)": 2 * np.tanh(x / 2),
        "ParametricSoftplus<alpha=2.0, beta=0.5>(x)": 2 * np.logaddexp(x / 2, 0),
        "DynamicSlice(x, start, end, axis)": x[..., 1:5],
        "ThresholdedRelu<alpha=0.5>(x)": x * (x > 0.5),
        "MeanVarianceNormalization<across_channels=0, normalize_variance=1>(x)": standardized,
    }
    for node, y in nodes.items():
        text = f"g (float[1,3,8,8] x) => (float[1,3,H,W] y) {{ y = {node} }}"
        yield node, (model(text, opset=7, start=ints(1), end=ints(5), axis=ints(3)), [([x], [y])])
