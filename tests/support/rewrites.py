"""Small models in ONNX's text syntax, and what the optimizer makes of them."""

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxruntime

import clika_core as clika
from clika_core._frontend.files.reading import read_model
from clika_core._frontend.model.preparation import prepare
from clika_core._optimizer.driver import optimize
from clika_core._plugins.registry import installed


def ints(*values):
    return np.array(values, np.int64)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def parse(text, opset=17, ir_version=8, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset}]> g {text}')
    for name, value in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def prepared(model):
    return prepare(read_model(model), None)


def optimized(model, **options):
    """The onnx_ir model that the built-in transforms give."""
    result, report = optimize(prepared(model), installed().transforms(), clika.OptimizeOptions(**options))
    assert report.failures == {}
    assert report.converged
    return result


def operators(model):
    """Those of subgraphs too, as one string."""
    return " ".join(node.op_type for node in model.graph.all_nodes())


def random_feeds(model, rng, dynamic):
    constants = {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for value in model.graph.input:
        if value.name not in constants:
            kind = value.type.tensor_type
            shape = [dim.dim_value if dim.HasField("dim_value") else dynamic for dim in kind.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            numbers = rng.standard_normal(shape) * (1 if dtype.kind == "f" else 300)
            feeds[value.name] = np.asarray(numbers > 0 if dtype.kind == "b" else numbers.astype(_through(dtype)), dtype)
    return feeds


def _through(dtype):
    return dtype if dtype.kind == "f" else np.int64


def run_in_onnxruntime(model, feeds, *, fuse=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not fuse:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def check_rewrite(model, expected, *, sizes=(1, 3), feeds=None):
    """The optimized model has the `expected` operators, is valid ONNX, and gives the same answers in both runtimes."""
    result = optimized(model)
    assert operators(result) == expected
    proto = ir.to_proto(result)
    onnx.checker.check_model(proto, full_check=True)
    assert [value.name for value in proto.graph.output] == [value.name for value in model.graph.output]
    rng = np.random.default_rng(0)
    with clika.load(model, jit=False) as graph:
        for inputs in feeds or [random_feeds(model, rng, size) for size in sizes]:
            wanted = run_in_onnxruntime(model, inputs)
            for found in (run_in_onnxruntime(proto, inputs), graph.run(inputs)):
                for actual, desired in zip(found, wanted, strict=True):
                    if desired.dtype.kind == "f":
                        np.testing.assert_allclose(actual, desired, rtol=1e-4, atol=1e-4, strict=True)
                    else:
                        np.testing.assert_array_equal(actual, desired, strict=True)
    return result
