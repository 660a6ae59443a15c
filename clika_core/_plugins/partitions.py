"""Partition compilers, which turn a whole run of nodes into one callable."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs

from clika_core._nodes import Node, Value
from clika_core._plugins.placement import Device
from clika_core._types import Array, CompileOptions


class Weights(Protocol):
    """A graph's packed weights, which its plans share."""

    def pack(self, packer: str, array: Array, *parameters: Any) -> Any:
        """`array` through the named packer, which runs once for each array and set of parameters."""

    def resident(self, array: Array) -> Any:
        """`array` as it is, contiguous and in the device's memory."""


@attrs.frozen
class Partition:
    """Nodes in execution order, all of whose values have a known type and symbolic shape.

    `inputs` leaves out constants and the values whose `content` is known.
    """

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    device: Device
    #: With `threads` resolved to a number.
    options: CompileOptions
    weights: Weights


@attrs.frozen
class StepTime:
    """One measured step: the kernel, the nodes that it computes, and its span on `time.perf_counter`'s clock."""

    kernel: str
    nodes: Sequence[Node]
    start: float
    seconds: float
    flops: int = 0
    bytes: int = 0


class Program(Protocol):
    """A compiled partition. Many threads may call it at once.

    If it has a method `memory_needed(sizes)`, a run whose `memory_limit` lacks that many bytes never calls it.
    """

    def __call__(self, inputs: Sequence[Any], sizes: Mapping[str, int], times: list[StepTime] | None) -> list[Any]:
        """Return fresh outputs. `sizes` has the symbols' values, and is often the same object while they repeat.

        If `times` is a list, append each step to it.
        """

    def steps(self) -> Sequence[tuple[str, Sequence[Node]]]:
        """Each kernel's name, and the nodes that it computes."""


@attrs.frozen
class PartitionCompiler:
    """Competes with kernels for each node by priority, and compiles the runs of nodes that it wins."""

    name: str
    #: Gives the reason for leaving a node to others, or None to take it.
    declines: Callable[[Node, Device], str | None]
    compile: Callable[[Partition], Program]
    priority: int = 10
