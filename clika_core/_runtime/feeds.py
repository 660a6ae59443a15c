"""Matches what a caller passes, by position or by name, to a graph's inputs and outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from clika_core._errors import invalid
from clika_core._ir.growth import LENGTH, Append, Growth
from clika_core._plugins.placement import Device
from clika_core._runtime import tensors
from clika_core._types import TensorSpec

if TYPE_CHECKING:
    import onnx_ir as ir


class Interface:
    """A graph's inputs and outputs. `defaulted` inputs have an initializer, and may be fed by name."""

    def __init__(
        self,
        declared: Sequence[TensorSpec],
        defaulted: Collection[str],
        outputs: Sequence[TensorSpec],
        appends: Sequence[Sequence[Any]] = (),
    ) -> None:
        self.appends = [Append(*append) for append in appends]
        self.declared = {spec.name: spec for spec in declared}
        self.defaulted = set(defaulted)
        self.inputs = [spec for name, spec in self.declared.items() if name not in self.defaulted]
        self.outputs = list(outputs)
        self.input_names = [spec.name for spec in self.inputs]
        self.output_names = [spec.name for spec in self.outputs]
        self._kinds = [(spec.dtype, spec.dims) for spec in self.inputs]

    @classmethod
    def of(cls, graph: ir.Graph) -> Interface:
        from clika_core._frontend.files.specs import spec_of
        from clika_core._frontend.model.appends import appends_in

        defaulted = [value.name or "" for value in graph.inputs if value.const_value is not None]
        return cls([*map(spec_of, graph.inputs)], defaulted, [*map(spec_of, graph.outputs)], appends_in(graph))

    def as_data(self) -> tuple[Any, ...]:
        """The arguments that make it again."""
        appends = tuple(map(tuple, self.appends))
        return tuple(self.declared.values()), tuple(sorted(self.defaulted)), tuple(self.outputs), appends

    def without(self, inputs: Collection[str], outputs: Collection[str]) -> Interface:
        declared = [spec for name, spec in self.declared.items() if name not in inputs]
        return Interface(
            declared, self.defaulted.difference(inputs), [x for x in self.outputs if x.name not in outputs]
        )

    def with_growth(self, growth: Growth) -> Interface:
        """That of the graph which appends to a state's pools."""
        if not growth.pools:
            return self
        pooled = [append for pool in growth.pools for append in pool.members]
        rest = self.without({append.input for append in pooled}, {append.output for append in pooled})
        declared = [*rest.declared.values(), LENGTH, *(pool.spec for pool in growth.pools)]
        return Interface(declared, rest.defaulted, [*rest.outputs, LENGTH])

    def fits(self, found: Sequence[tuple[tuple[int, ...], Any] | None]) -> bool:
        """Whether arrays of these shapes and types are just as declared. A decoder's many caches are checked as one."""
        if len(found) != len(self._kinds):
            return False
        return all(
            seen is not None and dtype is not None and seen[1] == dtype and tensors.has_shape(seen[0], sizes)
            for (dtype, sizes), seen in set(zip(self._kinds, found, strict=True))
        )

    def accept(self, given: Any, device: Device) -> dict[str, Any]:
        """The inputs, checked and converted, in declaration order."""
        named = _by_name(given, self.input_names, "input")
        if unknown := [name for name in named if name not in self.declared]:
            raise invalid(f"the graph has no input {listed(unknown)}; its inputs are {listed(self.input_names)}")
        if missing := [name for name in self.input_names if name not in named]:
            raise invalid(f"missing input {listed(missing)}; the graph's inputs are {listed(self.input_names)}")
        return {
            name: tensors.accept(named[name], spec, device) for name, spec in self.declared.items() if name in named
        }

    def buffers(self, given: Any) -> list[Any]:
        """The caller's buffer for each output, or None."""
        if not isinstance(given, Mapping):
            _by_name(given, self.output_names, "output")
            return list(given)
        if unknown := [name for name in given if name not in self.output_names]:
            raise invalid(f"the graph has no output {listed(unknown)}; its outputs are {listed(self.output_names)}")
        unused = dict(given)
        return [unused.pop(name, None) for name in self.output_names]


def _by_name(given: Any, names: Sequence[str], what: str) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    if not isinstance(given, list | tuple):
        raise invalid(f"{what}s must come as a list or a dict for {listed(names)}, found {type(given).__name__}")
    if len(given) != len(names):
        raise invalid(f"expected {len(names)} {what}s ({listed(names)}), found {len(given)}")
    return dict(zip(names, given, strict=True))


def listed(names: Sequence[object], most: int = 12) -> str:
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if names[most:] else "") or "none"
