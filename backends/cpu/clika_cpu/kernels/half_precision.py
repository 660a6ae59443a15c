"""The core's own operator for half-precision values that Cast does not take: sequences and optionals."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clika_core.backend import element_type
from clika_cpu.kernels.numerics import is_half
from clika_cpu.kernels.registry import kernel


@kernel("Convert", domain="clika")
def convert_floats(value: Any, *, to: int) -> tuple[Any]:
    """Half precision to float32, or float32 to half precision. Any other type passes unchanged."""
    target = element_type(to)

    def converted(x: Any) -> Any:
        if isinstance(x, Sequence):
            return [converted(item) for item in x]
        is_source = isinstance(x, np.ndarray) and (x.dtype == np.float32 if is_half(target) else is_half(x.dtype))
        return x.astype(target) if is_source else x

    return (converted(value),)
