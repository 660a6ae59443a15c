"""Merges kernels: elementwise loops into the kernel that feeds them, and three kernels into one attention."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeGuard

import attrs

from clika_core._compiler.lowering.attention import attention_of
from clika_core._compiler.ordering import schedule
from clika_core._ir import dims
from clika_core._ir.dims import Dim
from clika_core._ir.loops.expressions import Expr, NotAView, load, restride, rewrite, walk
from clika_core._ir.loops.kernels import Attention, Loop, LoopKernel, MatMul, Store, strides_in
from clika_core._ir.loops.views import Axis, Buffer, Strides, View, coalesce

# The widest vector that an epilogue must be able to load and store in one piece.
VECTOR_ELEMENTS = 16
MAX_STORES = 4
MAX_EPILOGUE = 120


def fuse(kernels: Sequence[LoopKernel], outputs: set[Buffer], *, for_decoders: bool = False) -> list[LoopKernel]:
    fused = _prune(_fuse_epilogues(_prune(kernels, outputs)), outputs)
    fused = _prune(_fuse_attention(fused, outputs, with_sinks=for_decoders), outputs)
    if for_decoders and any(map(_skips_keys, fused)):
        private = _private_buffers(fused, outputs)
        fused = _prune([_with_lookups(kernel, private) if _skips_keys(kernel) else kernel for kernel in fused], outputs)
    return _by_precedence(fused) if any(kernel.precedence for kernel in fused) else fused


def _prune(kernels: Sequence[LoopKernel], outputs: set[Buffer]) -> list[LoopKernel]:
    """Drop the stores that nothing reads, and the kernels that are left without any."""
    needed, kept = set(outputs), []
    for kernel in reversed(kernels):
        kernel.stores = tuple(store for store in kernel.stores if store.target.buffer in needed)
        if kernel.stores:
            needed.update(view.buffer for view in kernel.reads())
            kept.append(kernel)
    return kept[::-1]


def _fuse_epilogues(kernels: Sequence[LoopKernel]) -> list[LoopKernel]:
    """A loop joins the last kernel that it waits for, so everything else that it reads is ready by then."""
    kept: list[LoopKernel] = []
    last_writer: dict[Buffer, int] = {}
    for kernel in kernels:
        position = len(kept)
        if isinstance(kernel, Loop) and not kernel.reduced:
            source = max((last_writer.get(view.buffer, -1) for view in kernel.reads()), default=-1)
            if source >= 0 and kept[source].takes_epilogue and _absorb(kept[source], kernel):
                position = source
        if position == len(kept):
            kept.append(kernel)
        for store in kernel.stores:
            last_writer[store.target.buffer] = max(position, last_writer.get(store.target.buffer, -1))
    return kept


def _absorb(host: LoopKernel, loop: Loop) -> bool:
    written = {store.target.buffer for store in host.stores}
    loads = [node for node in walk(loop.expressions()) if node.op == "load" and node.payload.buffer in written]
    source = next((s.target for s in host.stores if s.target.buffer is loads[0].payload.buffer), None)
    change = source and not loads[0].args and _onto(loads[0].payload, source)
    if not change:
        return False
    values = {load(store.target): store.value for store in host.stores}

    def replace(node: Expr) -> Expr:
        if node.op == "load" and node.payload.buffer in written and node not in values:
            raise NotAView
        return values.get(node, node)

    try:
        moved = [store.restride(change) for store in loop.stores]
        stores = (*host.stores, *(Store(store.target, rewrite(store.value, replace)) for store in moved))
    except NotAView:
        return False
    parts = walk(store.value for store in stores)
    is_simple = len(parts) <= MAX_EPILOGUE and all(part.op != "load" or not part.args for part in parts)
    if len(stores) > MAX_STORES or not is_simple or not all(_is_vectorizable(s.axes[-1]) for s in strides_in(moved)):
        return False
    host.stores, host.nodes = stores, tuple(dict.fromkeys((*host.nodes, *loop.nodes)))
    return True


def _is_vectorizable(axis: Axis) -> bool:
    if not axis:
        return True
    extent, stride = axis[-1]
    return stride in (0, 1) and (len(axis) == 1 or (isinstance(extent, int) and extent % VECTOR_ELEMENTS == 0))


def _onto(reader: View, writer: View) -> Callable[[Strides], Strides | None] | None:
    """If `reader` visits each element of `writer` once, the change from its coordinates to the writer's."""
    if reader.strides.offset != writer.strides.offset:
        return None
    reading, reader_order, read = _in_memory_order(reader.strides)
    writing, writer_order, written = _in_memory_order(writer.strides)
    if read != written or any(factor.stride == 0 for factor in read):
        return None
    back = sorted(range(len(writer_order)), key=writer_order.__getitem__)

    def change(strides: Strides) -> Strides | None:
        digits = strides.reshape(reading)
        ordered = digits and digits.transpose(reader_order).reshape([writing[axis] for axis in writer_order])
        return ordered and ordered.transpose(back).reshape(writer.shape)

    return change


def _in_memory_order(strides: Strides) -> tuple[list[Dim], list[int], Axis]:
    """The extents of all factors, their order from slowest to fastest, and the memory that they span."""
    factors = [factor for axis in strides.axes for factor in axis]
    order = sorted(range(len(factors)), key=lambda i: -dims.nominal(factors[i].stride))
    return [factor.extent for factor in factors], order, coalesce(factors[i] for i in order)


def _private_buffers(kernels: Sequence[LoopKernel], outputs: set[Buffer]) -> dict[Buffer, LoopKernel]:
    """The writer of each buffer that one kernel alone reads, if it writes nothing else."""
    readers = Counter(buffer for kernel in kernels for buffer in {view.buffer for view in kernel.reads()})
    writers = Counter(store.target.buffer for kernel in kernels for store in kernel.stores)
    return {
        buffer: kernel
        for kernel in kernels
        if len(kernel.stores) == 1
        and (buffer := kernel.stores[0].target.buffer) not in outputs
        and readers[buffer] == writers[buffer] == 1
    }


def _fuse_attention(kernels: Sequence[LoopKernel], outputs: set[Buffer], *, with_sinks: bool) -> list[LoopKernel]:
    private = _private_buffers(kernels, outputs)
    return [(isinstance(kernel, MatMul) and attention_of(kernel, private, with_sinks)) or kernel for kernel in kernels]


def _skips_keys(kernel: LoopKernel) -> TypeGuard[Attention]:
    score = kernel.score if isinstance(kernel, Attention) else None
    return (
        score is not None
        and score.op == "select"
        and score.args[2].op == "const"
        and score.args[2].payload == -math.inf
    )


def _with_lookups(attention: Attention, private: Mapping[Buffer, LoopKernel]) -> Attention:
    """Rows that were gathered only for this attention are read from where they lie. It may skip most of them."""
    operands = (_gathered_rows(view, private.get(view.buffer)) or (view, None) for view in attention.operands())
    (q, k, v), lookups = zip(*operands, strict=True)
    return attrs.evolve(attention, q=q, k=k, v=v, lookups=lookups)


def _gathered_rows(operand: View, writer: LoopKernel | None) -> tuple[View, Expr] | None:
    """The view that the writer gathers from, and each row's offset in it, both in the operand's coordinates."""
    if not isinstance(writer, Loop) or writer.reduced:
        return None
    (store,) = writer.stores
    if store.value.op != "load" or not store.value.args or (change := _onto(store.target, operand)) is None:
        return None
    try:
        moved = restride(store.value, change)
    except NotAView:
        return None
    source, (offset,) = moved.payload, moved.args
    is_by_rows = not any(part.strides is not None and part.strides.varies(2) for part in walk([offset]))
    return (source, offset) if is_by_rows and source.strides.stride(2) == 1 and not source.strides.varies(1) else None


def _by_precedence(kernels: Sequence[LoopKernel]) -> list[LoopKernel]:
    writers: dict[Buffer, set[LoopKernel]] = {}
    needs = {}
    for kernel in kernels:
        needs[kernel] = set().union(*(writers.get(view.buffer, ()) for view in kernel.reads()))
        for store in kernel.stores:
            writers.setdefault(store.target.buffer, set()).add(kernel)
    return schedule(needs, lambda kernel: None)
