"""Control flow that keeps the work on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from clika_core._errors import invalid
from clika_core._plugins.kernels import Kernel
from clika_core._types import Array

Branch = Callable[[], list[Any]]


def _choose(condition: Array, *, then_branch: Branch, else_branch: Branch) -> tuple[Any, ...]:
    if condition.size != 1:
        raise invalid(f"the condition must have one element, found the shape {list(condition.shape)}")
    return tuple(then_branch() if condition.item() else else_branch())


#: Only the condition comes to the host; what the branches read stays where it is.
KERNELS = (Kernel("If", _choose, host_inputs=(0,), family="host"),)
