"""The hooks that a plugin may implement. They fire at load and finalize, never in a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import attrs
import pluggy

from clika_core._plugins.kernels import Kernel, WeightPacker
from clika_core._plugins.operators import Operator
from clika_core._plugins.partitions import PartitionCompiler
from clika_core._plugins.placement import Backend

if TYPE_CHECKING:
    import onnx_ir as ir

#: A plugin states the version that it was written for as its own `CLIKA_HOOK_VERSION`.
HOOK_VERSION = 1

hookspec = pluggy.HookspecMarker("clika")
hookimpl = pluggy.HookimplMarker("clika")


@attrs.frozen
class Transform:
    """A graph transform, as the hook `clika_transforms` gives it. Calling it calls `function`.

    `function(model)` edits an `onnx_ir.Model` in place, and returns whether it changed anything. It is called again and
    again until no transform changes the model, so it must be deterministic. If it raises or leaves the model invalid,
    all its changes are undone and `load` warns. `name` is what reports show and what `OptimizeOptions.skip` takes.
    Higher priorities run first; the built-in transforms are all above the default.
    """

    name: str
    function: Callable[[ir.Model], bool]
    priority: int = 0

    def __call__(self, model: ir.Model) -> bool:
        return self.function(model)


@hookspec
def clika_backends() -> Iterable[Backend]:
    """The backends that this plugin adds. Import their libraries later, when their devices are asked for."""
    raise NotImplementedError


@hookspec
def clika_operators() -> Iterable[Operator]:
    """The operators that this plugin adds. A record for a built-in operator is ignored."""
    raise NotImplementedError


@hookspec
def clika_kernels(backend: str) -> Iterable[Kernel] | None:
    """This plugin's kernels for the named backend."""


@hookspec
def clika_weight_packers(backend: str) -> Iterable[WeightPacker] | None:
    """This plugin's packers for the named backend."""


@hookspec
def clika_partition_compilers(backend: str) -> Iterable[PartitionCompiler] | None:
    """This plugin's partition compilers for the named backend."""


@hookspec
def clika_transforms() -> Iterable[Transform]:
    """This plugin's graph transforms."""
    raise NotImplementedError
