"""Models for the tests of stopped runs."""

import contextlib
import threading

import numpy as np
from support.processes import HANG_SECONDS
from support.runtime import model

from clika_core.backend import raise_if_stopped
from clika_core.ops import Operator, register_operator, unregister_operator

FOR_EVER = np.array(2**62)


def counting_loop():
    """y = x + n, one trip at a time."""
    body = "b (int64 i, bool c, float[N] v) => (bool d, float[N] w) { d = Identity(c) w = Add(v, one) }"
    text = f"(float[N] x, int64 n) => (float[N] y) {{ y = Loop(n, yes, x) <body = {body}> }}"
    return model(text, yes=True, one=np.float32(1))


class Gate:
    """The operator my.Gate, which gives x + 1 once the gate is open. With `polls`, a run can be stopped in it."""

    def __init__(self, polls):
        self.entered, self.open, self._polls = threading.Semaphore(0), threading.Event(), polls
        self.threads = set()
        self.model = model("(float[N] x) => (float[N] y) { y = my.Gate(x) }")

    def compute(self, x):
        self.threads.add(threading.current_thread())
        self.entered.release()
        while not self.open.wait(0.001):
            if self._polls:
                raise_if_stopped()
        return x + 1

    def wait_for_a_run(self):
        assert self.entered.acquire(timeout=HANG_SECONDS)


@contextlib.contextmanager
def gated(polls=True):
    gate = Gate(polls)
    register_operator(operator := Operator("Gate", domain="my", compute=gate.compute))
    try:
        yield gate
    finally:
        gate.open.set()
        unregister_operator(operator)
