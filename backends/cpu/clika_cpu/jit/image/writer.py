"""Makes a partition's image from its entries. The contents are:

- `code` and `scheduler`: linked machine code. The first has the kernels, and the second is the same in every image.
- `table`, `relocations` and `weights`: the entries, which of their words need an address, and the arrays addressed.
- `joint`: the like for several runs at once, as `loader/joint.py` describes, or None.
- `sizes`: the program that computes a run's values.
- `output_forms`, `arena_bytes`, `largest_output_bytes`, `most_operations` and `costs`: positions in those values.
- `outputs`: the number of each one's form. A decoder has many outputs, but few shapes and types.
- `order`: for each step as the table numbers it, its place in the image's `steps`.
- `regions`: the first step of each If, Loop and Scan, with the step that follows it.
- `stacks` and `byte_limit`: the steps that resize outputs, with the positions of those, and how far a run may grow.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clika_core.backend import MAX_TENSOR_BYTES, Partition, ProgramImage, Value
from clika_core.loops import Buffer, Dim, Signature, dims, plan_memory
from clika_cpu.jit.codegen.function import module_text
from clika_cpu.jit.codegen.step_function import Step, StepFunction
from clika_cpu.jit.image import cache, scheduler
from clika_cpu.jit.image.entries import Entry
from clika_cpu.jit.image.joint_table import joint_contents
from clika_cpu.jit.image.linker import Linker
from clika_cpu.jit.image.sizes import SizeWriter
from clika_cpu.jit.image.table import TableWriter
from clika_cpu.jit.target import Target

#: One element of a loop counts as this many operations.
ELEMENT_OPERATIONS = 64
_SCHEDULER = "scheduler"


def write_image(
    partition: Partition, entries: Sequence[Entry], external: Sequence[Buffer], target: Target
) -> ProgramImage:
    """`external` has the buffers of the partition's inputs, then those of its outputs."""
    signatures = [[Signature(step) for step in entry.steps] for entry in entries]
    steps = {
        signature.text: (step, signature)
        for entry, group in zip(entries, signatures, strict=True)
        for step, signature in zip(entry.steps, group, strict=True)
    }
    code, scheduler_code, kernels = _machine_code(steps, target)

    outside = set(external)
    used = ([buffer for signature in group for buffer, _ in signature.pointers] for group in signatures)
    loops = [
        range(i + entry.jump, i + 1) for i, entry in enumerate(entries) if entry.jump is not None and entry.jump < 0
    ]
    plan = plan_memory([[b for b in buffers if b not in outside and b.constant is None] for buffers in used], loops)
    sizes = SizeWriter()

    def write_entry(table: TableWriter, number: int) -> None:
        entry, calls = entries[number], [(kernels[signature.text], signature) for signature in signatures[number]]
        if len(calls) == 1:
            table.call(number, *calls[0], entry.jump)
        else:
            table.call_several(number, scheduler_code["exports"]["chained" if entry.is_chain else "together"], calls)

    table, joint = TableWriter(external, plan, partition.weights, sizes), None
    for number in range(len(entries)):
        write_entry(table, number)
    if partition.has_state:
        joint = joint_contents(entries, signatures, external, plan, partition.weights, sizes, write_entry)

    outputs = [_output(value, sizes) for value in partition.outputs]
    forms = {form: number for number, form in enumerate(dict.fromkeys(outputs))}
    output_bytes = [size for *_, size in outputs]
    costs = [sizes.dim(cost) for entry in entries for cost in (entry.flops, entry.bytes)]
    # Copies and casts come first, since a node is reported by the last step that has it.
    reported = sorted(range(len(entries)), key=lambda i: {"elementwise": 0, "reduce": 1}.get(entries[i].name, 2))
    contents = {
        "code": code,
        "scheduler": scheduler_code,
        **table.contents(),
        "joint": joint,
        "output_forms": list(forms),
        "outputs": [forms[output] for output in outputs],
        "largest_output_bytes": sizes.largest(output_bytes),
        "most_operations": sizes.largest(sizes.dim(count) for entry in entries for count in _operations(entry)),
        "costs": array.array("q", costs).tobytes(),
        "order": np.argsort(reported).tolist(),
        **_regions(partition, entries, external[len(partition.inputs) :]),
        "sizes": sizes.contents(total_bytes=sizes.sum([table.arena_bytes, *output_bytes])),
    }
    return ProgramImage(contents, [(entries[i].name, entries[i].nodes) for i in reported])


def source_of(step: Step, signature: Signature, target: Target) -> str:
    step.emit(function := StepFunction(signature, target))
    text = module_text(function)
    # A function and its values form cycles, which would hold the step's weights after the graph is closed.
    vars(function).clear()
    return text


def _machine_code(
    steps: Mapping[str, tuple[Step, Signature]], target: Target
) -> tuple[dict[str, Any], dict[str, Any], dict[str, int]]:
    """The kernels' linked code, the scheduler's, and each kernel's offset by its signature's text."""
    generators = {text: functools.partial(source_of, *step, target) for text, step in steps.items()}
    objects = cache.object_files({_SCHEDULER: lambda: scheduler.source(target), **generators}, target)
    kernels, own = Linker(), Linker()
    offsets = {text: kernels.add(objects[text])["kernel"] for text in steps}
    return kernels.contents({}), own.contents(own.add(objects[_SCHEDULER])), offsets


def _regions(partition: Partition, entries: Sequence[Entry], outputs: Sequence[Buffer]) -> dict[str, Any]:
    return {
        "regions": [(i, i + entry.span) for i, entry in enumerate(entries) if entry.span],
        "stacks": [(i, [*map(outputs.index, entry.resized)]) for i, entry in enumerate(entries) if entry.resized],
        "byte_limit": min(partition.options.memory_limit or MAX_TENSOR_BYTES, MAX_TENSOR_BYTES),
    }


def _output(value: Value, sizes: SizeWriter) -> tuple[tuple[int, ...], np.dtype, int]:
    """Its shape, type and bytes."""
    shape, dtype = tuple(map(sizes.dim, value.shape or ())), np.dtype(value.dtype)
    return shape, dtype, sizes.product([*shape, sizes.dim(dtype.itemsize)])


def _operations(entry: Entry) -> list[Dim]:
    if entry.flops != 0:
        return [entry.flops]
    return [dims.product(getattr(step, "shape", ())) * ELEMENT_OPERATIONS for step in entry.steps]
