"""`Partition.to_onnx`: each model passes ONNX's full check, and ONNX Runtime computes with it what the CPU does."""

import numpy as np
import onnx
import onnxruntime
import pytest
from support.fake_device import Plugin, registered
from support.models import INVALID, parse, refused

import clika_core as clika
from clika_core._compiler.export.sizes import SizeRebuilder
from clika_core._compiler.export.writer import Writer
from clika_core._ir import dims
from clika_core._ir.nodes import Node, Value
from clika_core.backend import PartitionCompiler
from clika_core.ops._contents import as_content

RNG = np.random.default_rng(0)


def floats(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


class Exported:
    def __init__(self, partition, opset):
        self.partition, self.model = partition, partition.to_onnx(opset)
        onnx.checker.check_model(self.model, full_check=True)
        assert len(self.model.graph.output) == len(partition.outputs)
        self.session = onnxruntime.InferenceSession(self.model.SerializeToString())

    def __call__(self, inputs, sizes, times):
        return self.session.run(None, dict(zip((x.name for x in self.model.graph.input), inputs, strict=True)))

    def steps(self):
        return [("exported", self.partition.nodes)]


def exported(model, *feeds, opset=None, leaves=(), tolerance=1e-5, **fields):
    """The models of the partitions. Operators in `leaves` stay with the numpy kernels."""
    programs = []

    def declines(node, device):
        return "left" if node.op_type in leaves else None

    def compile_partition(partition):
        programs.append(Exported(partition, opset))
        return programs[-1]

    with clika.load(model, jit=False, optimize=False) as reference:
        expected = [reference.run(feed) for feed in feeds]
    compiler = PartitionCompiler("exporter", declines, compile_partition, 99, **fields)
    with registered(Plugin("cpu", compilers=[compiler])), clika.load(model, optimize=False) as graph:
        for feed, outputs in zip(feeds, expected, strict=True):
            for found, wanted in zip(graph.run(feed), outputs, strict=True):
                np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, strict=True)
    assert programs
    return [program.model for program in programs]


def partition_of(model):
    partitions = []
    compiler = PartitionCompiler("keeper", lambda *_: None, lambda p: partitions.append(p) or Exported(p, None), 99)
    with registered(Plugin("cpu", compilers=[compiler])), clika.load(model, optimize=False):
        return partitions[0]


HEADS = """g (float[B,T,8] x) => (float[B,2,T,4] y, int32[] count) <int64[2] split = {2, 4}, int64[1] front = {0},
        int64[1] two = {2}> {
    shape = Shape(x)  leading = Slice(shape, front, two)  target = Concat<axis=0>(leading, split)
    product = MatMul(x, w)  heads = Reshape(product, target)  y = Transpose<perm=[0,2,1,3]>(heads)
    size = Size(x)  narrow = Cast<to=6>(size)  signs = Cast<to=6>(x)  count = Add(signs, narrow)
}"""


@pytest.mark.parametrize("opset", [None, 11, 13, 17, 21])
def test_one_model_serves_every_size(opset):
    (model,) = exported(parse(HEADS, w=floats(8, 8)), [floats(2, 3, 8)], [floats(1, 5, 8)], opset=opset)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset or 18)]
    assert [[value.name for value in values] for values in (model.graph.input, model.graph.output)] == [
        ["x"],
        ["y", "count"],
    ]
    batch, tokens, width = model.graph.input[0].type.tensor_type.shape.dim
    assert (bool(batch.dim_param), bool(tokens.dim_param), width.dim_value) == (True, True, 8)
    assert model.graph.output[0].type.tensor_type.shape.dim[2].dim_param == tokens.dim_param


def test_a_size_that_no_input_holds_becomes_an_input():
    model = parse("""g (float[B,T,4] x) => (float[B,T,4] y) {
        shape = Shape(x)  flat = Flatten<axis=2>(x)  size = Abs(flat)  back = Reshape(size, shape)  y = Neg(back)
    }""")
    (written,) = exported(model, [floats(2, 3, 4)], [floats(3, 2, 4)], leaves=["Flatten", "Abs"])[-1:]
    assert [value.name for value in written.graph.input] == ["size", "shape"]


@pytest.mark.parametrize("opset", [11, 18])
def test_every_kind_of_dimension_is_rebuilt(opset):
    n, m = dims.symbol("n"), dims.symbol("m")
    sizes = [n * m - 2 * n + 7, (n - 9) // 2, (n - 9) // (m + 1), n % 3, dims.minimum(n, m), dims.maximum(n, 4), -1]
    x = Value("x", np.dtype(np.float32), (n, m))
    y = Value("y", np.dtype(np.int64), (len(sizes),), content=as_content(sizes, [len(sizes)]))
    writer = Writer({"": opset}, [x, y])
    SizeRebuilder(writer, [x]).rebuild_all([Node("Identity", [y], [])])
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in writer.constants.items()]
    graph = onnx.helper.make_graph(writer.nodes, "g", [writer.declaration(x)], [writer.declaration(y)], constants)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for shape in ((2, 3), (12, 5), (0, 0)):
        (found,) = session.run(None, {"x": floats(*shape)})
        assert tuple(found) == dims.evaluator(sizes)(dict(zip("nm", shape, strict=True)))


@pytest.mark.parametrize("opset", [None, 11, 13])
@pytest.mark.parametrize(
    ("source_opset", "nodes"),
    [
        (11, "y = Softmax<axis=1>(x)"),
        (13, "y = LogSoftmax<axis=1>(x)"),
        (13, "y = Softmax(x)"),
        (11, "a, b = Split<axis=1>(x)  y = Sub(a, b)"),
        (18, "a, b, y = Split<axis=3, num_outputs=3>(x)"),
        (11, "a = ReduceMean<axes=[-1]>(x)  b = Squeeze<axes=[3]>(a)  y = Unsqueeze<axes=[0]>(b)"),
        (10, "scales = Constant<value=float[4] {1, 1, 0.7, 1.5}>()  y = Resize(x, scales)"),
        (6, "y = Clip<min=-0.5>(x)"),
        (21, "shape = Constant<value=int64[2] {-1, 5}>()  y = Reshape<allowzero=1>(x, shape)"),
        (21, "y = AveragePool<kernel_shape=[2,2], dilations=[1,1]>(x)"),
    ],
)
def test_operators_that_changed_their_form(source_opset, nodes, opset):
    model = parse(f"g (float[N,4,6,5] x) => (float[] y) {{ {nodes} }}", opsets=f'"": {source_opset}')
    exported(model, [floats(2, 4, 6, 5)], [floats(1, 4, 6, 5)], opset=opset)


@pytest.mark.parametrize(
    ("node", "opsets"),
    [
        ("Gelu(x)", {"": 20}),
        ('Pad<mode="wrap">(x, pads)', {"": 19}),
        ("com.microsoft.QuickGelu<alpha=1.5>(x)", {"": 18, "com.microsoft": 1}),
        ("SimplifiedLayerNormalization(x, gain)", {"": 23}),
    ],
)
def test_the_default_opset_is_the_lowest_that_will_do(node, opsets):
    text, imports = f"g (float[N,4] x) => (float[] y) {{ y = {node} }}", '"": 21, "com.microsoft": 1'
    (model,) = exported(parse(text, opsets=imports, pads=np.int64([0, 1, 0, 1]), gain=floats(4)), [floats(3, 4)])
    assert {entry.domain: entry.version for entry in model.opset_import} == opsets


@pytest.mark.parametrize("half_weights", [False, True])
def test_a_float16_weight_stays_float16_and_is_stored_once(half_weights):
    text = "g (float16[N,160] x) => (float16[N,160] y) { once = MatMul(x, w)  y = MatMul(once, w) }"
    model = parse(text, w=floats(160, 160, dtype=np.float16) / 12)
    (written,) = exported(model, [floats(3, 160, dtype=np.float16)], tolerance=5e-3, half_weights=half_weights)
    assert [tensor.data_type for tensor in written.graph.initializer] == [onnx.TensorProto.FLOAT16]


def test_what_an_opset_cannot_express_is_refused():
    partition = partition_of(parse("g (float[N] x) => (float[N] y) { [smooth] y = Gelu(x) }"))
    with refused(clika.Status.UNIMPLEMENTED, "in opset 17: Gelu node 'smooth' has no operator in this opset"):
        partition.to_onnx(17)
    for opset in (10, 1000, "18"):
        with refused(INVALID, "takes an opset from 11 to"):
            partition.to_onnx(opset)
