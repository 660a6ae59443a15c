"""What a partition's table is written from."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from clika_core.backend import Node
from clika_core.loops import Buffer, Dim
from clika_cpu.jit.codegen.step_function import Step


@attrs.frozen
class Entry:
    """Steps that run as one, with what a profile says about them."""

    steps: Sequence[Step]
    nodes: Sequence[Node]
    flops: Dim = 0
    bytes: Dim = 0
    #: Whether they have the same tasks, and each task does them in order. Otherwise they are independent.
    is_chain: bool = False
    #: How many entries further the walk goes on if the step reports a jump. It is negative at the end of a loop.
    jump: int | None = None
    #: For the first entry of a region, how many the region has.
    span: int = 0
    #: The outputs that get another number of rows if the step asks for that.
    resized: Sequence[Buffer] = ()

    @property
    def name(self) -> str:
        return self.steps[0].name

    def __add__(self, other: Entry) -> Entry:
        parts = (*self.steps, *other.steps), (*self.nodes, *other.nodes)
        return Entry(*parts, self.flops + other.flops, self.bytes + other.bytes)
