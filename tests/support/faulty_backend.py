"""A plugin for testing the conformance kit: a device on which each operator fails in another way."""

import os
import signal
import time

import numpy as np
from support.fake_device import ARITHMETIC, FakeDevice, on_device

import clika_core as clika
from clika_core.backend import Backend, Kernel


class Forgetful(FakeDevice):
    """Does not notice overlaps, and writes one element past a bound buffer."""

    def overlaps(self, first, second):
        return first is second

    def copy(self, tensor, into=None):
        if into is not None and into.memory.base is not None:
            np.lib.stride_tricks.as_strided(into.memory, [into.memory.size + 1], [into.dtype.itemsize])[-1] = 0
        return super().copy(tensor, into)


def clobbering_sign(x):
    return np.sign(x, out=x)


def broken(x):
    FakeDevice.upload = None  # As after a fault on a GPU, nothing works any more in this process.
    raise RuntimeError("the launch failed")


KERNELS = [
    *ARITHMETIC,
    on_device("Abs", np.negative),
    on_device("Floor", lambda x: np.floor(x).astype(np.float64)),
    on_device("Ceil", lambda x: np.ceil(x)[None]),
    on_device("Cos", lambda x: os.kill(os.getpid(), signal.SIGKILL)),
    on_device("Sin", lambda x: time.sleep(600)),
    on_device("Tan", broken),
    on_device("Bernoulli", lambda p: (p > 0.5).astype(p.dtype)),
]


@clika.hookimpl
def clika_backends():
    return [Backend("fake", lambda: [FakeDevice(0), Forgetful(1)])]


@clika.hookimpl
def clika_kernels(backend):
    return {"fake": KERNELS, "cpu": [Kernel("Sign", clobbering_sign, priority=99)]}.get(backend)
