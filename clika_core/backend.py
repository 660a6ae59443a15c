"""What a backend is written with. See docs/writing-a-backend.md."""

from clika_core._cache import DiskCache
from clika_core._element_types import element_type
from clika_core._errors import invalid, unsupported
from clika_core._forking import hold_across_fork
from clika_core._ir.nodes import Node, Value
from clika_core._ir.plan import ProgramImage
from clika_core._ir.sequences import SharedSequence
from clika_core._limits import MAX_RANK, MAX_TENSOR_BYTES
from clika_core._plugins.hooks import HOOK_VERSION
from clika_core._plugins.kernels import Kernel, KernelSet, WeightPacker
from clika_core._plugins.partitions import (
    LoadContext,
    Partition,
    PartitionCompiler,
    Program,
    StepTime,
    Weights,
)
from clika_core._plugins.placement import Backend, Device, Peaks, Stream
from clika_core._plugins.registry import register_plugin, unregister_plugin
from clika_core._stopping import raise_if_stopped
from clika_core._types import Array

__all__ = [
    "HOOK_VERSION",
    "MAX_RANK",
    "MAX_TENSOR_BYTES",
    "Array",
    "Backend",
    "Device",
    "DiskCache",
    "Kernel",
    "KernelSet",
    "LoadContext",
    "Node",
    "Partition",
    "PartitionCompiler",
    "Peaks",
    "Program",
    "ProgramImage",
    "SharedSequence",
    "StepTime",
    "Stream",
    "Value",
    "WeightPacker",
    "Weights",
    "element_type",
    "hold_across_fork",
    "invalid",
    "raise_if_stopped",
    "register_plugin",
    "unregister_plugin",
    "unsupported",
]
