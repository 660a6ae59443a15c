"""Files that bend the specification or leave something undeclared, and whose meaning is plain all the same."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from clika_core.conformance._suites.field.building import F32, Example, case_with_variants, grid, ints, model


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
