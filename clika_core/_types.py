"""The value types of the public API."""

import enum
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import attrs
import numpy as np

from clika_core._errors import invalid
from clika_core._printable import printable

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
PRECISIONS = ("exact", "bf16", "fp16", "tf32")


def _sizes(dims: Iterable[int] | None) -> tuple[int, ...] | None:
    return None if dims is None else tuple(dims)


@attrs.frozen
class TensorSpec:
    """The name, type and shape of an input or output.

    `dims` is None when even the rank is unknown. For a sequence, an optional or a map, `kind` says so, and
    `dtype` and `dims` describe the elements.
    """

    DYNAMIC_DIM: ClassVar[int] = -1

    name: str
    dtype: np.dtype | None = attrs.field(converter=attrs.converters.optional(np.dtype))
    dims: tuple[int, ...] | None = attrs.field(converter=_sizes)
    dim_names: tuple[str | None, ...] = attrs.field(converter=tuple, eq=False)
    kind: str = "tensor"

    @dim_names.default
    def _unnamed(self) -> tuple[None, ...]:
        return (None,) * len(self.dims or ())

    def __str__(self) -> str:
        if self.dims is None:
            shape = "[...]"
        else:
            sizes = (name or "?" if d < 0 else str(d) for d, name in zip(self.dims, self.dim_names, strict=True))
            shape = f"[{', '.join(sizes)}]"
        element = f"{'string' if self.dtype == object else self.dtype or '?'}{shape}"
        return printable(f"{self.name}: {element if self.kind == 'tensor' else f'{self.kind} of {element}'}")


class Layout(enum.Enum):
    """The order of an image tensor's axes."""

    NCHW = enum.auto()
    NHWC = enum.auto()
    UNKNOWN = enum.auto()


def _positive(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1):
        raise invalid(f"{field.name} must be a positive integer, not {value!r}")


def _seconds(_: object, field: "attrs.Attribute[Any]", value: Any) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0):
        raise invalid(f"{field.name} must be a number of seconds, 0 or more, not {value!r}")


def _known_precision(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if value not in PRECISIONS:
        raise invalid(f"{field.name} must be one of {', '.join(PRECISIONS)}, not {value!r}")


def _names(value: str | Sequence[str] | None) -> tuple[str, ...] | None:
    return None if value is None else (value,) if isinstance(value, str) else tuple(value)


@attrs.frozen(kw_only=True)
class CompileOptions:
    """How a model becomes a ModelGraph."""

    sample_inputs: Mapping[str, Any] | Sequence[Any] | None = attrs.field(default=None, eq=False)
    threads: int | None = attrs.field(default=None, validator=_positive)
    precision: str = attrs.field(default="exact", validator=_known_precision)
    cpu_fallback: bool = True
    jit: bool = True
    outputs: tuple[str, ...] | None = attrs.field(default=None, converter=_names)
    memory_limit: int | None = attrs.field(default=None, validator=_positive)
    last_position: tuple[str, ...] | None = attrs.field(default=None, converter=_names)


@attrs.frozen(kw_only=True)
class ExecutionOptions:
    """What to record during a run, and how long it may take.

    The executor keeps each record; a path also writes it there as JSON. Past `timeout` seconds from the call, the run
    stops with DEADLINE_EXCEEDED.
    """

    profile: bool = False
    trace: bool | str | os.PathLike[str] = False
    dump_minmax: bool | str | os.PathLike[str] = False
    timeout: float | None = attrs.field(default=None, validator=_seconds)


def timeout_of(options: object) -> float | None:
    """None also for what is no ExecutionOptions, which the run itself refuses."""
    return float(options.timeout) if isinstance(options, ExecutionOptions) and options.timeout is not None else None
