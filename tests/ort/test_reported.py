"""Programs from public bug reports. Each runs on ONNX Runtime too, which shows that the expected values are its own."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto
from support.models import parse

import clika_core as clika

RNG = np.random.default_rng(0)
W, X = (np.float32(RNG.integers(-8, 9, shape)) for shape in ((32, 32), (3, 32)))
SCALED_PRODUCT = parse(
    f"""g (float[n, 32] x, int64 rate) => (float[n, 32] y) {{
        product = MatMul(x, w)  factor = Cast<to={TensorProto.FLOAT}>(rate)  y = Mul(product, factor)
    }}""",
    w=W,
).SerializeToString()


@pytest.mark.parametrize(
    ("column", "codes"),
    [
        (np.array([["a"], ["é"]]), [0, 1]),
        ([["a"], ["zz"]], [0, -1]),
        (np.array([["a"], [np.nan]], object), [0, 2]),
        (np.array([["a"], [None]], object), [0, 3]),
        (np.array([["a"], [3]], object), [0, 4]),
    ],
)
def test_a_string_column_may_have_missing_values(ort, column, codes):
    model = parse(
        """g (string[n, 1] x) => (int64[n, 1] y) {
            y = ai.onnx.ml.LabelEncoder<keys_strings=["a", "é", "nan", "None", "3"], values_int64s=[0, 1, 2, 3, 4]>(x)
        }""",
        opsets='"": 18, "ai.onnx.ml": 3',
    )
    (y,) = ort.InferenceSession(model.SerializeToString()).run(None, {"x": column})
    assert y.tolist() == [[code] for code in codes]


@pytest.mark.parametrize("rate", [np.array(2), np.array([2]), [2]], ids=repr)
def test_a_scalar_input_takes_a_one_element_vector(ort, rate):
    (y,) = ort.InferenceSession(SCALED_PRODUCT).run(None, {"x": X, "rate": rate})
    np.testing.assert_array_equal(y, X @ W * 2, strict=True)


@pytest.mark.parametrize("ort", ["clika_core.ort"], indirect=True)
@pytest.mark.parametrize("rate", [2, np.int64(2)], ids=repr)
def test_a_scalar_input_takes_a_number(ort, rate):
    """ONNX Runtime refuses these."""
    (y,) = ort.InferenceSession(SCALED_PRODUCT).run(None, {"x": X, "rate": rate})
    np.testing.assert_array_equal(y, X @ W * 2, strict=True)


def test_an_input_of_rank_0_takes_a_matrix(ort):
    """That is how some exporters write an unknown rank."""
    model = parse("g (float x) => (float[] y) { y = Relu(x) }")
    (y,) = ort.InferenceSession(model.SerializeToString()).run(None, {"x": X})
    np.testing.assert_array_equal(y, np.maximum(X, 0), strict=True)


def test_options_for_free_dimensions_initializers_and_profiles(ort):
    options, weight = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(W)
    options.add_free_dimension_override_by_name("n", 3)
    options.add_initializer("w", weight)
    session = ort.InferenceSession(SCALED_PRODUCT, options)
    (y,) = session.run(None, {"x": X, "rate": np.array(1)})
    np.testing.assert_array_equal(y, X @ W, strict=True)
    assert session.get_inputs()[0].shape == [3, 32]
    assert session.end_profiling() == ""


def small_network(quantized):
    steps = [
        "Conv<pads=[1,1,1,1]>(v0, first)",
        "Relu(v1)",
        "MaxPool<kernel_shape=[2,2], strides=[2,2]>(v2)",
        "Conv<pads=[1,1,1,1]>(v3, second)",
        "Add(v4, v3)",
        "GlobalAveragePool(v5)",
        "Flatten(v6)",
        "Gemm(v7, last)",
    ]
    rng = np.random.default_rng(0)
    shapes = {"first": (32, 16, 3, 3), "second": (32, 32, 3, 3), "last": (32, 10)}
    lines = [f"{name} = DequantizeLinear({name}_bytes, step, signed_zero)" for name in shapes if quantized]
    for number, step in enumerate(["Identity(x)", *steps]):
        rounding = (
            f"q{number} = QuantizeLinear(r{number}, scale, zero)  v{number} = DequantizeLinear(q{number}, scale, zero)"
        )
        lines.append(f"r{number} = {step}  {rounding}" if quantized else f"v{number} = {step}")
    weights = {name: rng.integers(-60, 60, shape).astype(np.int8) for name, shape in shapes.items()}
    if quantized:
        weights = {f"{name}_bytes": weight for name, weight in weights.items()}
        weights |= {
            "step": np.float32(0.002),
            "signed_zero": np.int8(0),
            "scale": np.float32(0.05),
            "zero": np.uint8(128),
        }
    else:
        weights = {name: weight * np.float32(0.002) for name, weight in weights.items()}
    return parse(f"g (float[1,16,12,12] x) => (float[1,10] v8) {{ {' '.join(lines)} }}", opsets='"": 13', **weights)


@pytest.mark.parametrize(("quantized", "level"), [(False, "EXTENDED"), (True, "EXTENDED"), (True, "ALL")])
def test_files_saved_by_onnxruntime_run(tmp_path, quantized, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    feed = {"x": np.random.default_rng(1).standard_normal((1, 16, 12, 12), np.float32)}
    (expected,) = onnxruntime.InferenceSession(small_network(quantized).SerializeToString(), options).run(None, feed)
    with clika.load(tmp_path / "saved.onnx") as graph:
        np.testing.assert_allclose(graph.run(feed)[0], expected, rtol=1e-4, atol=0.051 if quantized else 1e-4)
