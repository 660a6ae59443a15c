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

    A size that the model leaves open is `DYNAMIC_DIM` in `dims`, and `dim_names` has each size's name or None. `dims`
    is None when even the rank is unknown, and `dtype` when the type is. Strings have the dtype `object`.

    `kind` is "tensor", "sequence", "optional" or "map". For the last three, `dtype` and `dims` describe the elements.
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
    """The order of an image tensor's axes: channels before height and width, channels last, or not known."""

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


def _a_name(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if value is not None and not isinstance(value, str):
        raise invalid(f"{field.name} must be the name of an input, not {value!r}")


def _names(value: str | Sequence[str] | None) -> tuple[str, ...] | None:
    return None if value is None else (value,) if isinstance(value, str) else tuple(value)


@attrs.frozen(kw_only=True)
class CompileOptions:
    """How a model becomes a ModelGraph. `clika.load` takes these fields as keywords. A bad value is INVALID_ARGUMENT.

    - `sample_inputs`: example inputs, as a list or a dict. The first plan is made for their shapes, and
      `OptimizeOptions(specialize=True)` fixes the model to those shapes.
    - `threads`: CPU threads for one run; by default what affinity and the cgroup quota allow. Results do not depend on
      it.
    - `precision`: "exact" computes in the model's own types, and half precision in float32. "bf16", "fp16" and "tf32"
      allow faster, less exact matrix units where the device has them.
    - `cpu_fallback`: whether nodes that the device lacks run on the CPU, with one warning. If not, the model is
      refused.
    - `jit`: whether the CPU generates machine code. If not, only its numpy kernels run.
    - `outputs`: names of any values of the main graph, to return in place of the model's outputs.
    - `memory_limit`: the bytes that one run may use, apart from weights and inputs. A run past the limit is
      RESOURCE_EXHAUSTED.
    - `last_position`: names of outputs of the shape [..., positions, width]. Only their last position is computed, so
      they have the shape [..., 1, width].
    - `padding_mask`: the name of an input of the shape [texts, positions], which is 0 at padding that no real token
      depends on. Padded positions are then not computed, and are zero in the outputs. A model that visibly mixes
      positions other than under that mask is INVALID_ARGUMENT.
    """

    sample_inputs: Mapping[str, Any] | Sequence[Any] | None = attrs.field(default=None, eq=False)
    threads: int | None = attrs.field(default=None, validator=_positive)
    precision: str = attrs.field(default="exact", validator=_known_precision)
    cpu_fallback: bool = True
    jit: bool = True
    outputs: tuple[str, ...] | None = attrs.field(default=None, converter=_names)
    memory_limit: int | None = attrs.field(default=None, validator=_positive)
    last_position: tuple[str, ...] | None = attrs.field(default=None, converter=_names)
    padding_mask: str | None = attrs.field(default=None, validator=_a_name)


@attrs.frozen(kw_only=True)
class ExecutionOptions:
    """What to record during a run, and how long it may take. Everything is off by default.

    - `profile`: record each step's kernel, nodes and time in `executor.profile`.
    - `trace`: record the steps as trace events for Chrome and Perfetto, in `executor.trace`.
    - `dump_minmax`: record each float value's range in `executor.minmax`. That run is not fused, and so is slower.
    - `timeout`: seconds from the call, past which the run stops with DEADLINE_EXCEEDED. The graph serves on.

    Each thread sees the records of its own runs. Given a path, `trace` and `dump_minmax` also write there, as JSON.
    """

    profile: bool = False
    trace: bool | str | os.PathLike[str] = False
    dump_minmax: bool | str | os.PathLike[str] = False
    timeout: float | None = attrs.field(default=None, validator=_seconds)


def timeout_of(options: object) -> float | None:
    """None also for what is no ExecutionOptions, which the run itself refuses."""
    return float(options.timeout) if isinstance(options, ExecutionOptions) and options.timeout is not None else None
