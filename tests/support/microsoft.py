"""Calls of com.microsoft operators, and their usual inputs."""

import numpy as np
from support.oracle import Case
from support.single_node import noise, whole


def microsoft(op_type, *inputs, **attributes):
    return Case(f"com.microsoft.{op_type}", *inputs, **attributes)


def quantized(*shape, dtype=np.uint8, seed=0):
    """Signed values stay within 7 bits, where ONNX Runtime's AVX2 products do not saturate."""
    return whole(*((0, 255) if dtype == np.uint8 else (-64, 63)), seed + 1, *shape, dtype=dtype)[seed, ...]


def scales(*shape):
    return np.asarray(np.abs(noise(*shape)) / 100 + 0.001, np.float32)
