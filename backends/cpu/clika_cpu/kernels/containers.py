"""Sequences, which are lists or shared sequences, and optionals, which are a value or None."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from clika_core.backend import Array, SharedSequence, invalid
from clika_cpu.kernels.arguments import checked_axis, integer
from clika_cpu.kernels.registry import kernel


@kernel("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


@kernel("SequenceConstruct")
def sequence_construct(*tensors: Array) -> list[Array]:
    return _of_one_type(list(tensors))


@kernel("SequenceLength")
def sequence_length(sequence: Sequence[Array]) -> Array:
    return np.array(len(sequence), np.int64)


@kernel("SequenceAt")
def sequence_at(sequence: Sequence[Array], position: Array) -> Array:
    return sequence[_position(position, sequence, len(sequence) - 1)]


@kernel("SequenceInsert")
def sequence_insert(sequence: Sequence[Array], tensor: Array, position: Array | None = None) -> Sequence[Array]:
    _of_one_type([*sequence[:1], tensor])
    index = _position(position, sequence, len(sequence))
    if getattr(tensor.base, "nbytes", 0) > 2 * tensor.nbytes:  # A small view must not keep a large result alive.
        tensor = tensor.copy()
    if index == len(sequence):
        return SharedSequence.extended(sequence, [tensor])
    return [*sequence[:index], tensor, *sequence[index:]]


@kernel("SequenceExtend", domain="clika")
def sequence_extend(sequence: Sequence[Array], *stacks: Array) -> Sequence[Array]:
    """The core's own operator for what a compiled loop appends: on each trip, a row of each of the stacks."""
    rows = [*itertools.chain.from_iterable(zip(*map(_rows, stacks), strict=True))]
    _of_one_type([*sequence[:1], *rows[: len(stacks)]])
    return SharedSequence.extended(sequence, rows)


def _rows(x: Array) -> Iterable[Array]:
    """Iterating over a vector would give scalars."""
    return x if x.ndim > 1 else (x[i, ...] for i in range(len(x)))


@kernel("SequenceErase")
def sequence_erase(sequence: Sequence[Array], position: Array | None = None) -> list[Array]:
    index = _position(position, sequence, len(sequence) - 1)
    return [*sequence[:index], *sequence[index + 1 :]]


def _position(position: Array | None, sequence: Sequence[Array], last: int) -> int:
    """A position counted from the front, which is `last` by default and at most."""
    index = last if position is None else integer("position", position)
    if not -len(sequence) <= index <= last:
        raise invalid(f"position {index} is outside a sequence of {len(sequence)} tensors")
    return index + len(sequence) if index < 0 else index


def _of_one_type(tensors: list[Array]) -> list[Array]:
    if len(types := {tensor.dtype for tensor in tensors}) > 1:
        raise invalid(f"a sequence holds one type, found {' and '.join(sorted(map(str, types)))}")
    return tensors


@kernel("SplitToSequence")
def split_to_sequence(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    axis = checked_axis(axis, x.ndim)
    extent = x.shape[axis]
    if split is None or split.ndim == 0:
        size = 1 if split is None else int(split)
        if size < 1:
            raise invalid(f"a scalar split must be positive, found {size}")
        starts = np.arange(0, extent, size)
    elif split.ndim > 1 or (split < 0).any() or split.sum() != extent:
        raise invalid(f"split must list lengths that add up to {extent}, found {split}")
    else:
        starts = np.cumsum(split) - split
    parts = np.split(x, starts, axis)[1:]
    return [part.squeeze(axis) for part in parts] if split is None and not keepdims else parts


@kernel("ConcatFromSequence")
def concat_from_sequence(sequence: Sequence[Array], *, axis: int, new_axis: int = 0) -> Array:
    if not sequence:
        raise invalid("the sequence must hold at least one tensor")
    if new_axis:
        return np.stack(list(sequence), checked_axis(axis, sequence[0].ndim + 1))
    return np.concatenate(list(sequence), checked_axis(axis, sequence[0].ndim))


@kernel("Optional")
def optional(value: Any = None, *, type: Any = None) -> tuple[Any]:
    return (value,)


@kernel("OptionalHasElement")
def optional_has_element(value: Any = None) -> Array:
    return np.array(value is not None)


@kernel("OptionalGetElement")
def optional_get_element(value: Any) -> Any:
    if value is None:
        raise invalid("the optional is empty")
    return value
