"""The JIT as a partition compiler."""

from __future__ import annotations

import numpy as np

from clika_core.backend import Device, Node, Partition, ProgramImage
from clika_core.loops import Lowerer
from clika_cpu.jit import experts, recurrent, spectra, support_vectors, trees
from clika_cpu.jit.codegen.values import BF16
from clika_cpu.jit.image.writer import write_image
from clika_cpu.jit.low_bit import lowering as low_bit
from clika_cpu.jit.selection import Selector
from clika_cpu.jit.steps import running_totals, scatter, suppression, top_k
from clika_cpu.jit.target import Target

_DTYPES = [BF16, *map(np.dtype, ("?", "f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"))]
_FAMILIES = experts, low_bit, recurrent, running_totals, scatter, spectra, support_vectors, suppression, top_k, trees
_OWN_LOWERINGS = [*(entry for family in _FAMILIES for entry in family.lowering), *trees.heart_lowering]
_lowerer = Lowerer(_DTYPES, _OWN_LOWERINGS, for_states=True, for_decoders=True)


def declines(node: Node, device: Device) -> str | None:
    if not Target.host().is_supported:
        return "the JIT needs AVX2 or NEON"
    return _lowerer.declines(node) or _integer_weights_vary(node) or trees.unlowerable(node)


def compile_partition(partition: Partition, target: Target | None = None) -> ProgramImage:
    """From nodes to machine code, for this processor unless `target` names another."""
    target = (target or Target.host()).with_precision(partition.options.precision)
    lowered = _lowerer.lower(partition, target.product_type)
    entries = Selector(partition, lowered.kernels, target).entries
    return write_image(partition, entries, [*lowered.inputs, *lowered.outputs], target)


def _integer_weights_vary(node: Node) -> str | None:
    """Byte products read their weights packed, which happens once."""
    position = {"MatMulInteger": 1, "ConvInteger": 1, "QLinearMatMul": 3, "QLinearConv": 3}.get(node.op_type)
    weights = None if position is None else node.input(position)
    is_packable = weights is None or (
        weights.constant is not None and (weights.constant.ndim == 2 or "Conv" in node.op_type)
    )
    return None if is_packable else "its weights are not one constant matrix"
