"""Matrix products through cuBLAS. CuPy's own bindings refuse to run during a capture, so these are nvmath's."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clika_core.backend import Array
from clika_core.gpu import LibraryCall, LibraryError, Memory
from clika_core.loops import Buffer, View, dims
from clika_cuda.layouts import Layout, layout_of

#: What NVIDIA recommends for its newest GPUs. With its own workspace, a call allocates nothing while it is captured.
WORKSPACE_BYTES = 32 << 20
_WORKSPACE = Buffer(np.dtype(np.uint8), WORKSPACE_BYTES)
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType
_FAST = {"tf32": "COMPUTE_32F_FAST_TF32", "fp16": "COMPUTE_32F_FAST_16F", "bf16": "COMPUTE_32F_FAST_16BF"}


class Blas:
    """One device's handle, which lives as long as the process. After any failure it offers no more calls."""

    def __init__(self, device_name: str, active_stream: Callable[[], int]) -> None:
        self._device_name, self._active_stream = device_name, active_stream
        self._lock = threading.Lock()
        self._has_failed = False
        self._handle = 0
        self._cublas: Any = None

    def matmul(self, a: View, b: View, product: View, precision: str) -> LibraryCall | None:
        layout = layout_of(a, b, product)
        if layout is None or a.dtype != b.dtype or a.dtype.name not in _DATA_TYPES or not self._open():
            return None
        compute = "COMPUTE_64F" if a.dtype == np.float64 else "COMPUTE_32F"
        compute = _FAST.get(precision, compute) if a.dtype == np.float32 else compute
        operands = (layout.a, layout.b, layout.product)
        sizes = [layout.batch, layout.rows, layout.depth, layout.columns]
        sizes += [size for x in operands for size in (x.offset, x.leading, x.batch_stride)]
        # alpha and beta have the type of the sums. cuBLAS reads them on the host, during the call.
        factors = np.array([1, 0], product.dtype)
        return LibraryCall(
            name="cublas",
            buffers=[a.buffer, b.buffer, product.buffer, _WORKSPACE],
            sizes=sizes,
            groups=dims.product(product.shape),
            function=functools.partial(self._multiply, layout, a.dtype, factors, self._cublas.ComputeType[compute]),
        )

    def _open(self) -> bool:
        with self._lock:
            if not self._handle and not self._has_failed:
                try:
                    from nvmath.bindings import cublas

                    self._cublas, self._handle = cublas, cublas.create()
                except Exception as error:
                    self._give_up(error)
            return not self._has_failed

    def _multiply(
        self,
        layout: Layout,
        dtype: np.dtype,
        factors: Array,
        compute: int,
        _: int,
        memory: Sequence[Memory],
        sizes: Array,
    ) -> None:
        cublas, (batch, rows, depth, columns), numbers = self._cublas, sizes[:4].tolist(), sizes[4:].reshape(3, 3)
        a, b, product = (
            (block.ptr + offset * kind.itemsize, _DATA_TYPES[kind.name], leading, stride)
            for block, kind, (offset, leading, stride) in zip(
                memory[:3], (dtype, dtype, factors.dtype), numbers.tolist(), strict=True
            )
        )
        turns = [cublas.Operation.T if x.is_transposed else cublas.Operation.N for x in (layout.b, layout.a)]
        alpha = factors.ctypes.data
        beta = alpha + factors.itemsize
        with self._lock:
            try:
                # In this order, because setting the stream resets the workspace.
                cublas.set_stream(self._handle, self._active_stream())
                cublas.set_workspace(self._handle, memory[3].ptr, WORKSPACE_BYTES)
                # cuBLAS is column-major, so it sees the transposes, and (a b)^T = b^T a^T.
                arguments = (*turns, columns, rows, depth, alpha, *b, *a, beta, *product, batch)
                cublas.gemm_strided_batched_ex(self._handle, *arguments, compute, cublas.GemmAlgo.DEFAULT)
            except Exception as error:
                self._give_up(error)
                raise LibraryError(str(error)) from error

    def _give_up(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            message = f"cuBLAS failed on {self._device_name}, so generated kernels multiply matrices instead"
            warnings.warn(f"{message}: {type(error).__name__}: {error}", RuntimeWarning, stacklevel=2)
