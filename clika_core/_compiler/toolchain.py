"""What all the plans of one finalized graph are compiled with."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from clika_core._compiler.assignment import Assigner
from clika_core._compiler.weights import WeightStore
from clika_core._plugins.placement import Device
from clika_core._plugins.registry import Registry
from clika_core._types import CompileOptions


@attrs.frozen
class Toolchain:
    #: As they were when the graph was finalized.
    plugins: Registry
    #: With `threads` resolved to a number.
    options: CompileOptions
    assigner: Assigner
    weights: Mapping[Device, WeightStore]
    #: The failures of compilers that the user was warned of, so that no later plan warns of them again.
    reported_failures: set[str] = attrs.Factory(set)

    @classmethod
    def for_device(cls, plugins: Registry, device: Device, options: CompileOptions) -> Toolchain:
        assigner = Assigner(plugins, device, options)
        weights = {place: WeightStore(place, plugins) for place in (device, assigner.host)}
        return cls(plugins, options, assigner, weights)
