"""Arrays, and the protocols by which libraries share them."""

import math
import types

import numpy as np
from support.cupy_double.machine import (
    Block,
    CUDARuntimeError,
    Device,
    Memory,
    MemoryPointer,
    Stream,
    get_current_stream,
)

DLPACK_CUDA = 2


class ndarray:
    """`host` is a numpy view of the device's bytes. The backend must never read it."""

    def __init__(self, host, mem):
        self._host, self.device = host, Device(mem.block.device)
        self.data = MemoryPointer(mem, host.ctypes.data - mem.block.address if host.size else 0)
        self.shape, self.dtype, self.strides, self.nbytes = host.shape, host.dtype, host.strides, host.nbytes
        self.flags = types.SimpleNamespace(c_contiguous=host.flags.c_contiguous)

    def __getitem__(self, key):
        return ndarray(self._host[key], self.data.mem)

    @property
    def T(self):
        return ndarray(self._host.T, self.data.mem)

    def get(self):
        with self.device:
            get_current_stream().synchronize()
        return self._host.copy()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("no implicit copy to the host")

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.device.id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if dl_device == (1, 0):
            return self.get().__dlpack__(max_version=max_version)
        Stream.at(stream or 0).wait_event(get_current_stream().record())
        return self

    @property
    def __cuda_array_interface__(self):
        layout = {"shape": self.shape, "typestr": self.dtype.str, "strides": self.strides}
        return layout | {"data": (self.data.ptr, False), "stream": get_current_stream().ptr or 1, "version": 3}


def empty(shape, dtype=float, order="C"):
    dtype = np.dtype(dtype)
    if dtype.type.__module__ != "numpy" and dtype.name != "bfloat16":
        raise ValueError(f"Unsupported dtype {dtype}")
    try:
        mem = Memory(math.prod(shape) * dtype.itemsize)
    except CUDARuntimeError as error:
        raise MemoryError("Out of memory allocating") from error
    return ndarray(mem.block.bytes.view(dtype).reshape(shape), mem)


def from_dlpack(array, *, device=None, copy=None):
    with Device(array.__dlpack_device__()[1]):
        return array.__dlpack__(stream=get_current_stream().ptr or 1, max_version=(1, 0), copy=copy)


def asarray(a):
    if isinstance(a, np.ndarray):
        made, host = empty(a.shape, a.dtype), a.copy()
        get_current_stream().enqueue(lambda: np.copyto(made._host, host))
        return made
    facts = a.__cuda_array_interface__
    if facts.get("stream") is not None:
        Stream.at(facts["stream"]).synchronize()
    block = Block.at(address := facts["data"][0])
    host = np.ndarray(facts["shape"], facts["typestr"], block.bytes, address - block.address, facts.get("strides"))
    return ndarray(host, types.SimpleNamespace(block=block, owner=a))


def get_default_memory_pool():
    return types.SimpleNamespace(free_all_blocks=lambda: None)
