"""The functions of cuBLAS and cuBLASLt, by their C names, with the checks of arguments that NVIDIA documents."""

from support.cuda_stub.linking import i32

INVALID_VALUE = 7
_BYTES = {0: 4, 1: 8, 2: 2, 14: 2}  # By cudaDataType.
#: The compute type, the type of A and B, and that of C.
_SUPPORTED = {(68, 0, 0), (68, 2, 0), (68, 14, 0), (70, 1, 1), (74, 0, 0), (75, 0, 0), (77, 0, 0)}


class Cublas:
    def __init__(self, driver):
        self._driver, self._objects = driver, {}

    def cublasCreate_v2(self, handle):
        self._driver.new_handle(handle, self._objects, {"device": self._driver.device, "stream": 0, "workspace": None})

    def cublasSetStream_v2(self, handle, stream):
        self._objects[handle].update(stream=stream, workspace=None)

    def cublasSetWorkspace_v2(self, handle, address, size):
        self._objects[handle]["workspace"] = address, size

    def cublasGemmStridedBatchedEx(
        self, handle, turn_a: i32, turn_b: i32, m: i32, n: i32, k: i32, alpha,
        a, a_type: i32, lda: i32, stride_a, b, b_type: i32, ldb: i32, stride_b, beta,
        c, c_type: i32, ldc: i32, stride_c, batch: i32, compute: i32,
    ):  # fmt: skip
        context = self._objects[handle]
        assert context["device"] == self._driver.device and a_type == b_type and (compute, a_type, c_type) in _SUPPORTED
        assert context["workspace"], "without a workspace, cuBLAS allocates one, also during a capture"
        accesses = [
            self._matrices(a, a_type, *((k, m) if turn_a else (m, k)), lda, batch, stride_a),
            self._matrices(b, b_type, *((n, k) if turn_b else (k, n)), ldb, batch, stride_b),
            self._matrices(c, c_type, m, n, ldc, batch, stride_c, writes=True),
            self._workspace(*context["workspace"]),
        ]
        return self._driver.enqueue("kernel", "cublas", context["stream"], accesses) and INVALID_VALUE

    def _matrices(self, address, kind, rows, columns, leading, batch, stride, writes=False):
        assert 0 < rows <= leading and min(columns, batch) > 0
        elements = (batch - 1) * stride + (columns - 1) * leading + rows
        return self._driver.access(address, elements * _BYTES[kind], writes=writes)

    def _workspace(self, address, size):
        assert address % 256 == 0
        return self._driver.access(address, size, writes=True)
