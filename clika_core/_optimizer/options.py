"""The options of `ModelGraph.optimize`."""

from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from clika_core._errors import invalid


def _check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise invalid(f"{name} must be an integer of at least {least}, not {value!r}")


def _transform_names(value: str | Iterable[str]) -> tuple[str, ...]:
    names: tuple[Any, ...] = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise invalid(f"skip must hold the names of transforms, not {value!r}")
    return names


@attrs.frozen(kw_only=True)
class OptimizeOptions:
    """How far `ModelGraph.optimize` goes. A bad value is INVALID_ARGUMENT.

    The optimizer passes over the transforms until nothing changes, but at most `max_iterations` times. It leaves out
    those that `skip` names, and an unknown name is NOT_FOUND. `specialize` first fixes the inputs' shapes to those of
    `CompileOptions.sample_inputs`. `stop_after` keeps only that many changes.
    """

    max_iterations: int = 20
    #: The names of transforms to leave out.
    skip: tuple[str, ...] = attrs.field(default=(), converter=_transform_names)
    #: Fix the inputs' shapes to those of the sample inputs.
    specialize: bool = False
    #: Stop once transforms have changed the graph this many times, to bisect for a bad one.
    stop_after: int | None = None

    def __attrs_post_init__(self) -> None:
        _check_count("max_iterations", self.max_iterations, 1)
        if self.stop_after is not None:
            _check_count("stop_after", self.stop_after, 0)
