"""Which outputs a state carries into which inputs, and what those inputs hold in the first run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from clika_core._errors import invalid
from clika_core._runtime.feeds import Interface, listed
from clika_core._types import TensorSpec


class Carry(NamedTuple):
    """One input, and the position of the output that feeds it."""

    spec: TensorSpec
    output: int
    growing_axis: int | None


class Wiring:
    """A checked mapping of inputs to outputs. `visible` is what the caller of a run with the state sees."""

    def __init__(self, interface: Interface, mapping: Mapping[str, str]) -> None:
        _check_names(interface, mapping)
        self.interface = interface
        self.kept_outputs = [i for i, name in enumerate(interface.output_names) if name not in mapping.values()]
        self.visible = Interface(
            [spec for name, spec in interface.declared.items() if name not in mapping],
            interface.defaulted.difference(mapping),
            [interface.outputs[position] for position in self.kept_outputs],
        )
        self.carries: dict[str, Carry] = {}
        for name, output_name in mapping.items():
            spec, position = interface.declared[name], interface.output_names.index(output_name)
            _check_fit(spec, interface.outputs[position])
            self.carries[name] = Carry(spec, position, self._growing_axis(spec, interface.outputs[position]))

    def first_value(self, name: str, fed: Mapping[str, Any] | None) -> Any:
        """Zeros, with a growing axis empty. Without the inputs `fed` to a run, sizes that they would tell are 1."""
        spec, _, growing_axis = self.carries[name]
        if spec.kind.startswith("optional"):
            return None
        if "sequence" in spec.kind:
            return []
        if spec.kind != "tensor" or spec.dims is None or spec.dtype is None:
            raise invalid(f"the model does not declare the type and shape of input {name!r}: give it in `initial`")
        shape = [0 if axis == growing_axis else size for axis, size in enumerate(spec.dims)]
        for axis in (axis for axis, size in enumerate(shape) if size < 0):
            if (source := self._source_of(spec, axis)) is None:
                raise invalid(f"nothing tells the size of axis {axis} of input {spec}: give its value in `initial`")
            shape[axis] = 1 if fed is None else fed[source[0]].shape[source[1]]
        return np.full(shape, "", object) if spec.dtype == object else np.zeros(shape, spec.dtype)

    def _source_of(self, spec: TensorSpec, axis: int) -> tuple[str, int] | None:
        """The axis of a fed input that has the same name. A first open axis without such a twin is the batch."""
        fed = [other for other in self.visible.inputs if other.kind == "tensor" and other.dims]
        if (name := spec.dim_names[axis]) is not None:
            for other in (other for other in fed if name in other.dim_names):
                return other.name, other.dim_names.index(name)
        if axis == _open_axes(spec)[0] and axis < 2:
            return next(((other.name, 0) for other in fed if 0 in _open_axes(other)), None)
        return None

    def _growing_axis(self, spec: TensorSpec, output: TensorSpec) -> int | None:
        """The open axis that the output calls by another name. Of several, the last: a batch comes first."""
        names = output.dim_names if len(output.dim_names) == len(spec.dim_names) else (None,) * len(spec.dim_names)
        fed_names = {name for other in self.visible.inputs for name in other.dim_names}
        changing = [
            axis
            for axis in _open_axes(spec)
            if (
                self._source_of(spec, axis) is None
                if spec.dim_names[axis] is None
                else names[axis] != spec.dim_names[axis]
            )
            and (spec.dim_names[axis] is None or spec.dim_names[axis] not in fed_names)
        ]
        return changing[-1] if changing and spec.kind == "tensor" else None


def _open_axes(spec: TensorSpec) -> list[int]:
    return [axis for axis, size in enumerate(spec.dims or ()) if size < 0]


def _check_names(interface: Interface, mapping: Mapping[str, str]) -> None:
    if unknown := [name for name in mapping if name not in interface.declared]:
        advice = "a state maps each input's name to an output's"
        raise invalid(f"the graph has no input {listed(unknown)} ({advice}); it has {listed(interface.input_names)}")
    if unknown := [name for name in mapping.values() if name not in interface.output_names]:
        raise invalid(f"the graph has no output {listed(unknown)}; its outputs are {listed(interface.output_names)}")


def _check_fit(spec: TensorSpec, output: TensorSpec) -> None:
    types_differ = spec.dtype is not None and output.dtype is not None and spec.dtype != output.dtype
    shapes_differ = (
        spec.dims
        and output.dims
        and (
            len(spec.dims) != len(output.dims)
            or any(min(a, b) >= 0 and a != b for a, b in zip(spec.dims, output.dims, strict=True))
        )
    )
    if types_differ or shapes_differ:
        raise invalid(f"output {output} cannot be carried into input {spec}")
