"""Small graphs in ONNX's text form, held against the numpy kernels."""

import copy
import re
import zlib

import attrs
import numpy as np
import onnx.parser
from onnx import helper, numpy_helper

import clika_core as clika

BF16 = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
OPSETS = {"ai.onnx.ml": 3, "com.microsoft": 1}
#: What the letters in a shape stand for. A static model has the first set; a dynamic one is run on all.
SIZES = (
    {"B": 2, "N": 37, "M": 19, "H": 9, "W": 13},
    {"B": 1, "N": 1, "M": 67, "H": 8, "W": 7},
    {"B": 3, "N": 130, "M": 3, "H": 17, "W": 20},
)
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5, "float64": 1e-12}


@attrs.frozen
class Input:
    """A size may be an expression in the letters. `make` takes a generator, the shape, and the letters by keyword."""

    dims: tuple
    dtype: np.dtype
    make: object

    def array(self, name="", sizes=SIZES[0]):
        shape = [eval(str(dim), {}, sizes) for dim in self.dims]
        generator = np.random.default_rng(zlib.crc32(f"{name}{shape}".encode()))
        return np.broadcast_to(self.make(generator, shape, **sizes), shape).astype(self.dtype, order="C")


def normal(*dims, dtype=np.float32, scale=1):
    return Input(dims, np.dtype(dtype), lambda generator, shape, **_: generator.standard_normal(shape) * scale)


def uniform(low, high, *dims, dtype=np.float32):
    return Input(dims, np.dtype(dtype), lambda generator, shape, **_: generator.uniform(low, high, shape))


def integers(low, high, *dims, dtype=np.int64):
    """Both ends are included, and may be expressions."""

    def make(generator, shape, **sizes):
        return generator.integers(eval(str(low), {}, sizes), eval(str(high), {}, sizes), shape, dtype, endpoint=True)

    return Input(dims, np.dtype(dtype), make)


def anything(*dims, dtype):
    """Over the whole range of an integer type."""
    if np.dtype(dtype).kind in "iu":
        return integers(np.iinfo(dtype).min, np.iinfo(dtype).max, *dims, dtype=dtype)
    return integers(0, 1, *dims, dtype=bool) if np.dtype(dtype) == bool else normal(*dims, dtype=dtype)


def fed(array):
    """An input with these very elements."""
    array = np.asarray(array)
    return Input(array.shape, array.dtype, lambda *_, **__: array)


def weights(*dims, dtype=np.float32, scale=0.2):
    return normal(*dims, dtype=dtype, scale=scale).array("weights")


def byte_weights(*dims, dtype=np.int8):
    return anything(*dims, dtype=dtype).array("weights")


class Case:
    """The values named y, y1, y2... are the outputs. An operand that is no `Input` is a constant.

    `kernel` is a step that must appear in the placement; `steps` is how far integer results may be off.
    """

    def __init__(self, text, *, opset=23, kernel=None, tolerance=1, steps=0, sizes=SIZES, **operands):
        self.text, self.opset, self.kernel, self.tolerance, self.steps = text, opset, kernel, tolerance, steps
        self.inputs = {name: x for name, x in operands.items() if isinstance(x, Input)}
        self.constants = {
            name: np.float32(x) if type(x) is float else np.asarray(x)
            for name, x in operands.items()
            if name not in self.inputs
        }
        self.is_dynamic = any(isinstance(dim, str) for x in self.inputs.values() for dim in x.dims)
        self.sizes = sizes if self.is_dynamic else sizes[:1]

    def __repr__(self):
        operators = dict.fromkeys(re.findall(r"= (?:\w+\.)*([A-Z]\w+)", self.text))
        return "-".join([*operators, next(iter(self.inputs.values())).dtype.name])

    def at(self, sizes):
        """The case on one set of sizes. Axes of size 1 may make other kernels the right ones."""
        case = copy.copy(self)
        case.sizes, case.kernel = (sizes,), None
        return case

    def feeds(self, dynamic):
        for sizes in self.sizes if dynamic else self.sizes[:1]:
            yield {name: x.array(name, sizes) for name, x in self.inputs.items()}

    def model(self, dynamic):
        graph = onnx.parser.parse_graph(f"g () => () {{ {self.text} }}")
        for name, x in self.inputs.items():
            dims = x.dims if dynamic else x.array(name, self.sizes[0]).shape
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), dims))
        graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in self.constants.items())
        for node in graph.node:
            node.name = node.output[0]
            graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if re.fullmatch(r"y\d*", name))
        opsets = [helper.make_opsetid(*entry) for entry in {"": self.opset, **OPSETS}.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)

    def compiled(self, dynamic, threads=1):
        """The results of each run. Every node must have been compiled."""
        with clika.load(self.model(dynamic), optimize=False, threads=threads) as graph:
            results = [graph.run(feeds) for feeds in self.feeds(dynamic)]
            report = graph.placement_report()
        assert all(node.device == "cpu" and re.match("jit|folded", node.kernel) for node in report), f"\n{report}"
        assert self.kernel is None or any(f"jit:{self.kernel}" in node.kernel for node in report), f"\n{report}"
        return results

    def check(self, dynamic, threads=(1,)):
        """The results are those of the numpy kernels, and the same to the bit for each count of threads."""
        first, *others = (self.compiled(dynamic, count) for count in threads)
        with clika.load(self.model(dynamic), optimize=False, jit=False) as graph:
            for feeds, results in zip(self.feeds(dynamic), first, strict=True):
                for actual, expected in zip(results, graph.run(feeds), strict=True):
                    self._assert_close(actual, expected)
        for other in others:
            assert [[y.tobytes() for y in run] for run in other] == [[y.tobytes() for y in run] for run in first]

    def _assert_close(self, actual, expected):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.name in TOLERANCES:
            actual, wide = actual.astype(float), expected.astype(float)
            tolerance = TOLERANCES[expected.dtype.name] * self.tolerance
            typical = np.median(np.abs(wide[np.isfinite(wide) & (wide != 0)]).tolist() or 0)
            np.testing.assert_allclose(actual, wide, rtol=tolerance, atol=tolerance * typical)
        elif self.steps:
            np.testing.assert_allclose(actual.astype(int), expected.astype(int), rtol=0, atol=self.steps)
            assert np.count_nonzero(actual != expected) <= 1 + expected.size // 50
        else:
            np.testing.assert_array_equal(actual, expected)
