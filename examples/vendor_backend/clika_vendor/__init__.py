"""A complete clika backend that hands whole partitions to another compiler. ONNX Runtime plays the vendor."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from clika_core import hookimpl
from clika_core.backend import Array, Backend, Device, Node, Partition, PartitionCompiler, StepTime

CLIKA_HOOK_VERSION = 1

# The vendor's support table: the operators that it compiles, by the types that their first input may have.
_FLOATS, _NUMBERS = {"float32"}, {"float32", "int32", "int64"}
_STORED = _NUMBERS | {"float16", "bool"}
_TABLE = {
    "Conv Erf Exp Gemm LayerNormalization Log MatMul Pow ReduceMean Relu Sigmoid Softmax Sqrt Tanh": _FLOATS,
    "Abs Add Div Mul Neg Sub": _NUMBERS,
    "Cast Concat Expand Flatten Gather Identity Reshape Slice Squeeze Transpose Unsqueeze": _STORED,
}
SUPPORTED = {operator: types for operators, types in _TABLE.items() for operator in operators.split()}


class VendorDevice(Device):
    """The vendor's library reads and writes host memory, so its tensors are numpy arrays."""

    is_host = True

    def upload(self, array: Array) -> Array:
        return np.array(array, order="C")

    def download(self, tensor: Array) -> Array:
        return np.array(tensor, order="C")

    def adopt(self, tensor: Any) -> Array | None:
        return tensor if isinstance(tensor, np.ndarray) else None

    def copy(self, tensor: Array, into: Array | None = None) -> Array:
        if into is None:
            return np.array(tensor, order="C")
        into[...] = tensor
        return into

    def overlaps(self, first: Array, second: Array) -> bool:
        return bool(np.shares_memory(first, second))


def declines(node: Node, device: Device) -> str | None:
    """clika replaces a declined node by its function body if it can, and otherwise leaves it to the CPU."""
    if node.operator not in SUPPORTED:
        return "the vendor lacks this operator"
    first, *others = (str(value.dtype) for value in (*node.inputs, *node.outputs) if value is not None)
    if first not in SUPPORTED[node.operator] or not _STORED.issuperset(others):
        return "the vendor lacks this operator for these types"
    if node.attributes.get("auto_pad", "").startswith("SAME") and max(node.attributes.get("dilations", [1])) > 1:
        return "the vendor cannot choose the padding of a dilated kernel"
    if node.operator == "Expand" and 0 in node.outputs[0].shape:
        return "the vendor's optimizer drops an Expand to an empty shape"
    return None


class VendorProgram:
    """One partition, compiled once for all sizes."""

    def __init__(self, partition: Partition) -> None:
        import onnxruntime  # Not at the top: clika imports every installed plugin whenever a model loads.

        model = partition.to_onnx()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = partition.options.threads
        options.log_severity_level = 4  # Errors reach the caller as exceptions.
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self._input_names = [value.name for value in model.graph.input]
        self._nodes = partition.nodes

    def __call__(self, inputs: Sequence[Array], sizes: Mapping[str, int], times: list[StepTime] | None) -> list[Array]:
        start = time.perf_counter()
        outputs = self._session.run(None, dict(zip(self._input_names, inputs, strict=True)))
        if times is not None:
            times.append(StepTime("onnxruntime", self._nodes, start, time.perf_counter() - start))
        return outputs

    def steps(self) -> list[tuple[str, Sequence[Node]]]:
        return [("onnxruntime", self._nodes)]


@hookimpl
def clika_backends() -> Iterable[Backend]:
    return [Backend("vendor", lambda: [VendorDevice("vendor", 0, "ONNX Runtime as a vendor's compiler")])]


@hookimpl
def clika_partition_compilers(backend: str) -> Iterable[PartitionCompiler]:
    return [PartitionCompiler("vendor", declines, VendorProgram)] if backend == "vendor" else []
