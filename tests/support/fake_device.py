"""A small device with memory of its own, which records what is done to it."""

import contextlib
import threading
import weakref

import numpy as np

import clika_core as clika
from clika_core.backend import Backend, Device, Kernel, register_plugin, unregister_plugin


class FakeTensor:
    def __init__(self, device, memory):
        self.device, self.memory, self.shape, self.dtype = device, memory, memory.shape, memory.dtype
        device.live.add(self)

    def __getitem__(self, index):
        return FakeTensor(self.device, self.memory[index])


class FakeDevice(Device):
    def __init__(self, index=0):
        super().__init__("fake", index, "for tests")
        self.live = weakref.WeakSet()
        #: Pairs of an action and the stream that was active for it.
        self.log = []
        self.is_full = False
        self._local = threading.local()

    def did(self, action):
        self.log.append((action, getattr(self._local, "stream", None)))

    def count(self, action):
        return sum(done == action for done, _ in self.log)

    def upload(self, array):
        if self.is_full:
            raise MemoryError("the fake device is full")
        self.did("upload")
        return FakeTensor(self, np.array(array, order="C"))

    def download(self, tensor):
        self.did("download")
        return tensor.memory.copy()

    def adopt(self, tensor):
        return tensor if isinstance(tensor, FakeTensor) and tensor.device is self else None

    def copy(self, tensor, into=None):
        if into is None:
            return FakeTensor(self, tensor.memory.copy())
        into.memory[...] = tensor.memory
        return into

    def overlaps(self, first, second):
        return np.shares_memory(first.memory, second.memory)

    def owns_stream(self, native):
        return native == ("queue", self.index)

    @contextlib.contextmanager
    def activate(self, stream):
        self._local.stream = stream
        try:
            yield
        finally:
            self._local.stream = None

    def synchronize(self, stream=None):
        self.log.append(("synchronize", stream))


def on_device(op_type, function, **fields):
    """A kernel for the fake device from a function of numpy arrays, which takes no attributes."""

    def kernel(*tensors):
        device = tensors[0].device
        device.did(op_type)
        return FakeTensor(device, np.asarray(function(*(tensor.memory for tensor in tensors))))

    return Kernel(op_type, kernel, **fields)


class Plugin:
    """Offers what it is given to one backend, and counts the calls of its hooks."""

    def __init__(self, backend, *, devices=None, kernels=(), packers=(), compilers=(), transforms=()):
        self.backend, self.devices = backend, devices
        self.kernels, self.packers, self.compilers, self.transforms = kernels, packers, compilers, transforms
        self.calls = 0

    def _offer(self, backend, items):
        self.calls += 1
        return items if backend == self.backend else None

    @clika.hookimpl
    def clika_backends(self):
        return self._offer(self.backend, [Backend(self.backend, self.devices)] if self.devices else [])

    @clika.hookimpl
    def clika_kernels(self, backend):
        return self._offer(backend, self.kernels)

    @clika.hookimpl
    def clika_weight_packers(self, backend):
        return self._offer(backend, self.packers)

    @clika.hookimpl
    def clika_partition_compilers(self, backend):
        return self._offer(backend, self.compilers)

    @clika.hookimpl
    def clika_transforms(self):
        return self._offer(self.backend, self.transforms)


ARITHMETIC = [on_device("Add", np.add), on_device("Mul", np.multiply), on_device("Neg", np.negative)]


@contextlib.contextmanager
def registered(plugin, name=None):
    register_plugin(plugin, name)
    try:
        yield plugin
    finally:
        unregister_plugin(plugin)


@contextlib.contextmanager
def fake_device(kernels=ARITHMETIC, **offers):
    """Yields fake:0. There is a fake:1 too."""
    devices = [FakeDevice(0), FakeDevice(1)]
    with registered(Plugin("fake", devices=lambda: devices, kernels=kernels, **offers)):
        yield devices[0]
