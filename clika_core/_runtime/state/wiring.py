"""Which outputs a state carries into which inputs, and what those inputs hold in the first run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from clika_core._errors import invalid
from clika_core._ir.growth import Append, Growth, Pool
from clika_core._runtime.feeds import Interface, listed
from clika_core._types import TensorSpec


class Carry(NamedTuple):
    """One input, and the output that feeds it."""

    spec: TensorSpec
    output: str
    growing_axis: int | None
    #: Set if the output is known to start with the input.
    append: Append | None


class Wiring:
    """A checked mapping of inputs to outputs. `visible` is what the caller of a run with the state sees.

    A windowed cache whose name is in `sized` keeps its size. Any other starts empty, and grows like a plain cache.
    """

    def __init__(self, interface: Interface, mapping: Mapping[str, str], sized: Collection[str]) -> None:
        self.shown = set(interface.output_names).difference(mapping.values())
        self.visible = interface.without(mapping.keys(), set(mapping.values()))
        self.carries: dict[str, Carry] = {}
        outputs = {spec.name: spec for spec in interface.outputs}
        appends = {(append.input, append.output): append for append in interface.appends}
        for name, output in mapping.items():
            spec, append = interface.declared[name], appends.get((name, output))
            _check_fit(spec, outputs[output])
            if append and append.axis in _open_axes(spec) and not (append.is_windowed and name in sized):
                self.carries[name] = Carry(spec, output, append.axis, append)
            else:
                self.carries[name] = Carry(spec, output, self._growing_axis(spec, outputs[output]), None)
        growing = [carry.append for carry in self.carries.values() if carry.append]
        unwindowed = tuple(append.output for append in growing if append.is_windowed)
        self.growth = Growth(self._pools(interface), tuple(sorted(unwindowed)))
        self.unpooled = mapping.keys() - {append.input for pool in self.growth.pools for append in pool.members}

    def _pools(self, interface: Interface) -> tuple[Pool, ...]:
        """A node appends in place only if each of its growing outputs goes into its own input, and nowhere else."""
        uses = Counter(carry.output for carry in self.carries.values())
        carried = {
            carry.append for carry in self.carries.values() if uses[carry.output] == 1 and _is_numeric(carry.spec)
        }
        lost = {append.site for append in interface.appends if append not in carried}
        members: dict[tuple[Any, ...], list[Append]] = {}
        for append in (
            append for append in dict.fromkeys(interface.appends) if append.site and append.site not in lost
        ):
            spec = self.carries[append.input].spec
            names = None, *(None if axis == append.axis else name for axis, name in enumerate(spec.dim_names))
            held_as = np.float32 if np.dtype(spec.dtype).name in ("float16", "bfloat16") else spec.dtype
            members.setdefault((held_as, spec.dims, names, append.axis, append.depth), []).append(append)
        return tuple(
            Pool(TensorSpec(f"pool {i} of the state", dtype, (len(own), *dims), names), tuple(own))
            for i, ((dtype, dims, names, *_), own) in enumerate(members.items())
        )

    def first_value(self, name: str, fed: Mapping[str, Any] | None) -> Any:
        """Zeros, with a growing axis empty. Without the inputs `fed` to a run, sizes that they would tell are 1."""
        spec, _, growing_axis, append = self.carries[name]
        if spec.kind.startswith("optional"):
            return None
        if "sequence" in spec.kind:
            return []
        if spec.kind != "tensor" or spec.dims is None or spec.dtype is None:
            raise invalid(f"the model does not declare the type and shape of input {name!r}: give it in `initial`")
        shape = [0 if axis == growing_axis else size for axis, size in enumerate(spec.dims)]
        if append and append.depth and shape[-1] < 0:
            shape[-1] = append.depth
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
        fed_names = {name for other in self.visible.inputs for name in other.dim_names}
        for axis in reversed(_open_axes(spec) if spec.kind == "tensor" else ()):
            if (name := spec.dim_names[axis]) is None:
                if self._source_of(spec, axis) is None:
                    return axis
            elif name not in fed_names and (name,) != output.dim_names[axis : axis + 1]:
                return axis
        return None


def _is_numeric(spec: TensorSpec) -> bool:
    return spec.kind == "tensor" and spec.dtype is not None and spec.dtype != object


def _open_axes(spec: TensorSpec) -> list[int]:
    return [axis for axis, size in enumerate(spec.dims or ()) if size < 0]


def check_names(interface: Interface, mapping: Mapping[str, str]) -> None:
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
