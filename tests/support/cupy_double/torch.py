"""As much of PyTorch as bears on streams. It has a current stream of its own, of which CuPy knows nothing."""

import contextlib
import types

import numpy as np
from support.cupy_double import arrays
from support.cupy_double.machine import Stream

_current = [Stream.null]


class Tensor:
    """Its work goes to PyTorch's current stream."""

    def __init__(self, values):
        self._array = arrays.empty(values.shape, values.dtype)
        self._array._host[...] = values

    def copy_(self, source):
        _current[-1].enqueue(lambda: np.copyto(self._array._host, source._array._host))

    def numpy(self):
        _current[-1].synchronize()
        return self._array._host.copy()

    def data_ptr(self):
        return self._array.data.ptr

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream=-1, max_version=None, copy=None):
        """The consumer waits for the current stream only, whichever one last used the tensor."""
        if stream != -1:
            Stream.at(stream or 0).wait_event(_current[-1].record())
        return self._array[...]


@contextlib.contextmanager
def _stream(side):
    _current.append(side)
    try:
        yield
    finally:
        _current.pop()


cuda = types.SimpleNamespace(
    Stream=lambda: Stream(non_blocking=True),
    stream=_stream,
    current_stream=lambda index: types.SimpleNamespace(cuda_stream=_current[-1].ptr),
)
