"""Variants of the example backend, each with one bug of a kind that real backends have."""

import contextlib
import types
from pathlib import Path
from typing import NamedTuple

from support.fake_device import registered

EXAMPLE = Path(__file__).parents[2] / "examples/example_backend/clika_toy/__init__.py"

# What the example lacks, written rightly, so that bugs can be planted there too.
ADDITIONS = '''
import contextlib
import threading

from clika_core.backend import PartitionCompiler

_state, _local, _stored_at_once = {}, threading.local(), _stored


def _finish(stream):
    while stream is not None and stream.native:
        tensor, array = stream.native.pop(0)
        tensor.raw()[...] = array


def _active():
    return getattr(_local, "stream", None)


def _stored(array):
    """On a stream, the memory is written only once somebody waits for that stream."""
    if _active() is None:
        return _stored_at_once(array)
    tensor = ToyTensor(array.shape, array.dtype)
    _active().native.append((tensor, np.array(array)))
    return tensor


@contextlib.contextmanager
def _activate(device, stream):
    outer, _local.stream = _active(), stream
    try:
        yield
    finally:
        _local.stream = outer


ToyTensor.raw = ToyTensor.mapped
ToyTensor.mapped = lambda tensor: _finish(_active()) or tensor.raw()
ToyDevice.activate = _activate
ToyDevice.stream = lambda device, native=None: Device.stream(device, [])
ToyDevice.synchronize = lambda device, stream=None: _finish(stream or _active())


def _only(dtype):
    return lambda node: None if node.inputs[0].dtype == dtype else "another type"


@kernel("Add", declines=_only(np.int64))
def add_integers(x, y):
    return _stored(np.add(x.mapped(), y.mapped()))


@kernel("Div", declines=_only(np.int64))
def divide(x, y):
    return _stored((x.mapped() - np.fmod(x.mapped(), y.mapped())) // y.mapped())


@kernel("Mod", declines=_only(np.int64))
def modulo(x, y):
    return _stored(np.mod(x.mapped(), y.mapped()))


@kernel("ReduceSum", declines=_only(np.float16), host_inputs=(1,))
def reduce_sum(x, axes=None, *, keepdims=1):
    axes = None if axes is None else tuple(axes)
    return _stored(x.mapped().sum(axes, np.float32, keepdims=bool(keepdims)).astype(x.dtype))


@kernel("Softmax")
def softmax(x, *, axis=-1):
    powers = np.exp(x.mapped() - x.mapped().max(axis, keepdims=True, initial=-np.inf))
    return _stored(powers / powers.sum(axis, keepdims=True))


class Negations:
    def __init__(self, partition):
        self.partition = partition

    def __call__(self, inputs, sizes, times):
        values = dict(zip(self.partition.inputs, inputs))
        for node in self.partition.nodes:
            values[node.outputs[0]] = _stored(-values[node.inputs[0]].mapped())
        return [values[value] for value in self.partition.outputs]

    def steps(self):
        return [("negations", self.partition.nodes)]


@hookimpl
def clika_partition_compilers(backend):
    declines = lambda node, device: None if node.op_type == "Neg" else "no kernel"
    return [PartitionCompiler("toy", declines, Negations)] if backend == "toy" else []


def _into(key, array):
    """For the bugs: a buffer that is kept, and used again."""
    buffer = _state.setdefault((key, array.shape), ToyTensor(array.shape, array.dtype))
    buffer.mapped()[...] = array
    return buffer
'''


class Bug(NamedTuple):
    description: str
    #: A case that finds it.
    case: str
    right: str
    wrong: str


ADD = "return _stored(a.mapped() + b.mapped())"
MUL = "return _stored(a.mapped() * b.mapped())"
RELU = "return _stored(np.maximum(x.mapped(), 0))"
LEAKY = "np.where(x.mapped() >= 0, x.mapped(), x.mapped() * np.float32(alpha))"
PRODUCT = 'np.einsum("...ik,...jk->...ij", rows.mapped(), columns.mapped())'
PACK = "return _stored(matrices.swapaxes(-1, -2))"
UPLOAD = "return _stored(array)\n"
DOWNLOAD = "return tensor.mapped().copy()"

BUGS = [
    # Memory
    Bug(
        "Relu writes to its input",
        "node/relu",
        RELU,
        "np.maximum(x.mapped(), 0, out=x.mapped()); return x",
    ),
    Bug(
        "MatMul spoils its weight",
        "constant/matmul_2d",
        f"return _stored({PRODUCT})",
        f"y = _stored({PRODUCT}); columns.mapped()[...] *= 2; return y",
    ),
    Bug("Mul reuses the buffer of its result", "stress/mul_float32", MUL, "return _into(0, a.mapped() * b.mapped())"),
    Bug(
        "A program reuses the buffers of its outputs",
        "node/neg",
        "_stored(-values[node.inputs[0]].mapped())",
        "_into(node, -values[node.inputs[0]].mapped())",
    ),
    Bug(
        "`upload` keeps the caller's memory",
        "contract/an_upload_is_a_copy",
        UPLOAD,
        "tensor = _stored(array); tensor._memory = np.require(array, requirements='CW'); return tensor\n",
    ),
    Bug(
        "`upload` caches by the array's address",
        "node/mul",
        UPLOAD,
        "return _state.setdefault((array.ctypes.data, array.shape), (array, _stored(array)))[1]\n",
    ),
    Bug(
        "`upload` ignores strides",
        "contract/transfers_take_any_shape_and_strides",
        UPLOAD,
        "return _stored(array.ravel('K').reshape(array.shape))\n",
    ),
    Bug("`download` gives a view", "contract/a_download_is_a_copy", DOWNLOAD, "return tensor.mapped()"),
    Bug(
        "`copy` gives an alias",
        "contract/a_copy_is_independent",
        "into or ToyTensor(tensor.shape, tensor.dtype)",
        "into or tensor",
    ),
    Bug(
        "`adopt` copies",
        "contract/an_adopted_tensor_shares_its_memory",
        "return tensor if isinstance",
        "return self.copy(tensor) if isinstance",
    ),
    # State, threads and streams
    Bug(
        "The packer caches by shape",
        "stress/matmul_float32",
        PACK,
        "return _state.setdefault(matrices.shape, _stored(matrices.swapaxes(-1, -2)))",
    ),
    Bug(
        "Relu keeps the shape that it first saw with each number of elements",
        "stress/relu_float32",
        RELU,
        "y = np.maximum(x.mapped(), 0); return _stored(y.reshape(_state.setdefault((y.ndim, y.size), y.shape)))",
    ),
    Bug(
        "LeakyRelu keeps the first node's `alpha`",
        "stress/leakyrelu_float32",
        "np.float32(alpha)",
        "np.float32(_state.setdefault('alpha', alpha))",
    ),
    Bug(
        "MatMul shares a scratch buffer between threads",
        "stress/matmul_float32",
        PRODUCT,
        PRODUCT.replace("rows.mapped()", "_into(0, rows.mapped()).mapped()"),
    ),
    Bug(
        "`download` does not wait for the stream",
        "contract/transfers_are_ordered_on_a_stream",
        DOWNLOAD,
        "return tensor.raw().copy()",
    ),
    Bug(
        "`synchronize` does not wait",
        "contract/transfers_are_ordered_on_a_stream",
        "_finish(stream or _active())",
        "None",
    ),
    Bug(
        "Relu starts before the stream's earlier work is done",
        "stress/relu_float32",
        RELU,
        RELU.replace("mapped", "raw"),
    ),
    # Shapes
    Bug(
        "MatMul fails on an empty tensor",
        "stress/matmul_float32",
        f"return _stored({PRODUCT})",
        f"rows.mapped().max(); return _stored({PRODUCT})",
    ),
    Bug(
        "Relu gives rank 1 for rank 0",
        "stress/relu_float32",
        RELU,
        "return _stored(np.atleast_1d(np.maximum(x.mapped(), 0)))",
    ),
    Bug(
        "Mul broadcasts by repeating",
        "stress/mul_float32",
        MUL,
        "return _stored(a.mapped() * np.resize(b.mapped(), np.broadcast_shapes(a.shape, b.shape)))",
    ),
    Bug(
        "Add skips an addend of zeros, and so its broadcast",
        "stress/add_float32",
        ADD,
        f"{ADD} if b.mapped().any() else a",
    ),
    Bug(
        "Softmax takes every negative axis for the last",
        "stress/softmax_float32",
        "    powers = np.exp(",
        "    axis = max(axis, -1); powers = np.exp(",
    ),
    Bug(
        "MatMul drops the remainder after its blocks of 256",
        "stress/matmul_float32",
        PRODUCT,
        PRODUCT.replace(".mapped()", ".mapped()[..., : rows.shape[-1] // 256 * 256 or None]"),
    ),
    Bug(
        "Relu launches too few threads for a million elements",
        "stress/relu_float32",
        RELU,
        "y = np.array(np.maximum(x.mapped(), 0)); y.reshape(-1)[1 << 20 :] = -1; return _stored(y)",
    ),
    # Values
    Bug("Relu turns NaN into zero", "stress/relu_float32", "np.maximum(x.mapped(), 0)", "np.fmax(x.mapped(), 0)"),
    Bug(
        "Mul takes zero times infinity for zero",
        "stress/mul_float32",
        MUL,
        "return _stored(np.where(a.mapped() == 0, 0, a.mapped() * b.mapped()))",
    ),
    Bug(
        "Mul flushes subnormal results to zero",
        "stress/mul_subnormal_float32",
        MUL,
        "y = a.mapped() * b.mapped(); return _stored(np.where(abs(y) < 2.0**-126, 0, y))",
    ),
    Bug("LeakyRelu ignores `alpha`", "node/leakyrelu", "np.float32(alpha)", "np.float32(0.01)"),
    Bug(
        "LeakyRelu takes `alpha=0` for the default",
        "stress/leakyrelu_float32",
        "np.float32(alpha)",
        "np.float32(alpha or 0.01)",
    ),
    Bug(
        "LeakyRelu assumes that `alpha` is below 1",
        "stress/leakyrelu_float32",
        LEAKY,
        "np.maximum(x.mapped(), x.mapped() * np.float32(alpha))",
    ),
    Bug(
        "MatMul rounds its float32 operands as TF32 does",
        "stress/matmul_float32",
        PRODUCT,
        PRODUCT.replace("rows.mapped()", "((rows.mapped().view('u4') + 4096) >> 13 << 13).view('f4')"),
    ),
    Bug(
        "ReduceSum keeps its sum in float16",
        "stress/reducesum_float16",
        "return _stored(x.mapped().sum(",
        "return _stored(x.mapped().cumsum()[-1:] if axes is None and x.mapped().size else x.mapped().sum(",
    ),
    Bug(
        "Add computes int64 in float64",
        "stress/add_int64",
        "np.add(x.mapped(), y.mapped())",
        "np.add(x.mapped(), y.mapped(), dtype=float).astype(x.dtype)",
    ),
    Bug("Div rounds integers down", "stress/div_int64", " - np.fmod(x.mapped(), y.mapped())", ""),
    Bug("Mod takes the sign of the dividend", "stress/mod_int64", "np.mod(", "np.fmod("),
    Bug(
        "The transform takes an exponent of 2.5 for 2",
        "stress/pow_fraction_float32",
        "exponent == 2",
        "int(exponent) == 2",
    ),
    Bug(
        "The transform drops the exponent's axes",
        "stress/pow_more_axes_float32",
        "exponent.shape == ()",
        "exponent.size == 1",
    ),
]


@contextlib.contextmanager
def toy_backend(bug=None):
    """Registers the device "toy", with the bug if one is given."""
    source = EXAMPLE.read_text() + ADDITIONS
    if bug is not None:
        assert source.count(bug.right) == 1
        source = source.replace(bug.right, bug.wrong)
    module = types.ModuleType("planted")
    exec(source, vars(module))
    with registered(module):
        yield
