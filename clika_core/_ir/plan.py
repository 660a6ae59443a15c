"""A plan: the steps that compute a graph for all inputs that meet its conditions.

The compiler returns a plan, the runtime executes it, and a compiled file stores it, so it is plain data. A run keeps
its tensors in numbered slots, which steps read and write. The records are named tuples because a warm start imports
them, and those are the quickest classes to define, the more so when their annotations are not strings.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from clika_core._ir.graph import Path
from clika_core._ir.nodes import Node
from clika_core._types import TensorSpec

#: Integer arithmetic on the symbols that stand for sizes, such as "2*s0+1", or a comparison such as "s0-s1>=0".
Formula: TypeAlias = str
#: The recipe of a weight that was only copied.
AS_IT_IS = "()"


class ProgramImage(NamedTuple):
    """A compiled partition as data that holds no address, so that it can be stored and loaded by another process.

    `contents` may nest tuples, lists and dicts with string keys. Their items are None, bools, numbers, strings, bytes,
    dtypes, dimensions, nodes and numpy arrays. Put machine code in bytes, which are checked whenever they are read
    from disk. Put weights in arrays, which come back read-only, aligned to 64 bytes and shared between processes. A
    node comes back with its name, operator and index only.
    """

    contents: Mapping[str, Any]
    #: Each kernel's name, and the nodes that it computes.
    steps: Sequence[tuple[str, Sequence[Node]]]


class TensorForm(NamedTuple):
    """The type and shape that a tensor is expected to have. None expects nothing."""

    dtype: np.dtype | None
    shape: tuple[Formula, ...] | None


class Measurement(NamedTuple):
    """What a run reads off one tensor: its type, and the symbols that its sizes or its elements give values to."""

    origin: Path
    dtype: np.dtype | None
    sizes: tuple[str, ...] | None
    elements: tuple[str, ...] | None


class Conditions(NamedTuple):
    """The symbols that get their values at one point of a run, and all that can be checked from then on."""

    measurements: tuple[Measurement, ...]
    #: Comparisons that the compiler assumed to hold.
    guards: tuple[Formula, ...]
    #: The bytes of results, each with the name of a value that has so many. None may pass `byte_limit`.
    byte_counts: Mapping[Formula, str]
    byte_limit: int
    #: What generated code computes in 64 bits, and might not fit.
    wide_operands: tuple[Formula, ...]
    #: The shapes that generated code loops over.
    shapes: tuple[tuple[Formula, ...], ...]
    #: Each length up to which the run appends to a state's pool, with that pool's capacity.
    room: tuple[tuple[Formula, Formula], ...] = ()


class Body(NamedTuple):
    """A subgraph that a kernel calls. It has plans of its own, and `captures` outer values follow its own inputs."""

    path: Path
    captures: int
    input_specs: tuple[TensorSpec, ...]
    output_specs: tuple[TensorSpec, ...]


class Check(NamedTuple):
    """Measure values that the run has computed, and leave the plan unless they meet the conditions."""

    conditions: Conditions


class CallProgram(NamedTuple):
    """Run a compiled partition. `program` is a ProgramImage, or a live Program, with which no plan can be stored."""

    compiler: str
    on_host: bool
    program: Any
    #: By position, the inputs that kernels made. Generated code trusts its shapes, so these are checked first.
    unchecked: Mapping[int, TensorForm]
    #: By position, what the outputs of a plugin's program are held to.
    promised: Mapping[int, TensorForm]


class CallKernel(NamedTuple):
    """Compute one node. The step reads the node's inputs, then the values that its bodies capture."""

    node: Node
    on_host: bool
    #: Which of the operator's kernels, as `Registry.kernel_name` has it.
    kernel: str
    attributes: Mapping[str, Any]
    bodies: Mapping[str, Body]
    #: What a plugin's kernel is held to; None for an omitted output.
    outputs: tuple[TensorForm | None, ...]


class Pack(NamedTuple):
    """Pass a host array that is no constant through a weight packer."""

    packer: str
    on_host: bool


class Move(NamedTuple):
    """Copy a value between the host and the graph's device, unless it is there already."""

    to_host: bool


class Copy(NamedTuple):
    """Copy an output that may share memory with an input, a weight or another output."""

    #: A subgraph passes a sequence on as it is, since copying it on every trip of a loop would take quadratic time.
    skips_sequences: bool = False


class FromSizes(NamedTuple):
    """Make a small tensor whose elements follow from sizes."""

    dtype: np.dtype
    shape: tuple[int, ...]
    elements: tuple[Formula, ...]


class GiveUp(NamedTuple):
    """Leave the run to plain kernels: the graph has sizes that no generated code could take."""


Action: TypeAlias = Check | CallProgram | CallKernel | Pack | Move | Copy | FromSizes | GiveUp


class PlanStep(NamedTuple):
    action: Action
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    #: The slots that no later step reads.
    frees: tuple[int, ...] = ()


class Summary(NamedTuple):
    """Where a plan computes each node, for reports and warnings."""

    #: By the node's index in the model: its device, its kernel, and the reason for any fallback.
    placements: Mapping[int, tuple[str, str, str]]
    #: A value's name, and the devices that it goes from and to.
    transfers: tuple[tuple[str, str, str], ...]
    partitions: int
    #: The operators that the device lacks, and that run on the CPU.
    fallbacks: tuple[str, ...]


class Plan(NamedTuple):
    """The first slots hold the inputs."""

    #: What the slots hold before a run: the constants, and None elsewhere.
    slots: tuple[Any, ...]
    steps: tuple[PlanStep, ...]
    outputs: tuple[int, ...]
    #: What the inputs must meet. Each measurement's origin gives the position of its input.
    entry: Conditions
    #: For each output, its form if the inputs' sizes determine it.
    output_forms: tuple[TensorForm | None, ...]
    summary: Summary
    #: For a plan that would be better had the compiler seen more of a run: the values that it has seen.
    hinted: tuple[Path, ...] | None = None
    #: False after a compiler failed, since the next start may have better luck, or if a body has no lasting path.
    is_worth_storing: bool = True


class KeptPlans(NamedTuple):
    """The plans of one graph or subgraph. `plans` starts with the one to try first."""

    plans: tuple[Plan, ...] = ()
    #: The plan that assumes nothing, if it was needed, and whether no other can be made.
    general: Plan | None = None
    only_general: bool = False


class PackedWeight(NamedTuple):
    """What a packer made of an array. `recipe` spells out the packer's name and parameters, or is AS_IT_IS."""

    recipe: str
    source: Any
    result: Any


class NoPlan(enum.Enum):
    """Why the compiler gave no plan with shapes."""

    #: The plan that assumes nothing serves these inputs.
    FOR_THESE_INPUTS = enum.auto()
    #: It serves all inputs.
    FOR_ANY_INPUTS = enum.auto()
    #: Whether the device takes every node depends on the inputs of the first run.
    BEFORE_A_RUN = enum.auto()
