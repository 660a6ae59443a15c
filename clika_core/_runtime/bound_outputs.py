"""The buffers that a caller gives for outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.array_utils import byte_bounds

from clika_core._errors import invalid
from clika_core._plugins.placement import Device
from clika_core._runtime import tensors
from clika_core._types import Array

#: Of `flags.num`: contiguous in row-major order, owning its memory, aligned and writable.
_PLAIN_BUFFER = 0x1 | 0x4 | 0x100 | 0x400


def are_plainly_apart(buffers: Sequence[Any], inputs: Sequence[Array]) -> bool:
    """Whether they are writable arrays that cannot overlap an input or each other, told without taking an address.

    Arrays that numpy allocated separately never overlap, and a view's `base` is the array that was allocated.
    """
    if {x.flags.num & _PLAIN_BUFFER if type(x) is ndarray else 0 for x in buffers} != {_PLAIN_BUFFER}:
        return False
    bases = [x.base for x in inputs if not x.flags.owndata]
    if not all(type(base) is ndarray and base.flags.owndata for base in bases):
        return False
    distinct = {*map(id, buffers)}
    return len(distinct) == len(buffers) and distinct.isdisjoint(map(id, (*inputs, *bases)))


class BoundOutputs:
    """Buffers that are checked before the run, so that a refusal of one writes nothing."""

    def __init__(self, given: Sequence[Any], names: Sequence[str], inputs: Sequence[Any], device: Device) -> None:
        self._device, self._names = device, names
        #: For each output an array, a tensor of the device, or None.
        self.buffers = [None if x is None else self._writable(x, name) for x, name in zip(given, names, strict=True)]
        read = [x for value in inputs for x in (value if isinstance(value, list) else [value])]
        bound = [(name, buffer) for name, buffer in zip(names, self.buffers, strict=True) if buffer is not None]
        for earlier, later in self._overlapping([*read, *(buffer for _, buffer in bound)], len(read)):
            other = "an input" if earlier < len(read) else f"the one for output {bound[earlier - len(read)][0]!r}"
            raise invalid(f"the buffer for output {bound[later - len(read)][0]!r} overlaps {other}")

    def fit(self, forms: Sequence[tuple[Any, Any] | None]) -> bool:
        """Whether each buffer is an array of the shape and type that its output is known to have."""
        pairs = zip(self.buffers, forms, strict=True)
        return all(x is None or (isinstance(x, ndarray) and (x.shape, x.dtype) == form) for x, form in pairs)

    def plain_buffers(self) -> list[Array | None]:
        """The buffers that a program may write into, with None for those that get a copy afterwards."""
        return [x if isinstance(x, ndarray) and x.flags.carray else None for x in self.buffers]

    def fill(self, results: list[Any], place: Callable[[Any], Any]) -> list[Any]:
        """Copy the results that are not in their buffers yet. `place` moves an unbound one to where it is wanted."""
        pairs = list(zip(self.buffers, results, strict=True))
        named = zip(self._names, self.buffers, results, strict=True)
        left = [(name, buffer, result) for name, buffer, result in named if buffer is not None and buffer is not result]
        for name, buffer, result in left:
            if not hasattr(result, "shape") or (buffer.dtype, *buffer.shape) != (result.dtype, *result.shape):
                wanted = f"{result.dtype}{list(result.shape)}" if hasattr(result, "shape") else "no tensor"
                raise invalid(f"output {name!r} is {wanted}, but its buffer is {buffer.dtype}{list(buffer.shape)}")
        for _, buffer, result in left:
            if isinstance(buffer, ndarray):
                buffer[...] = tensors.to_host(result, self._device)
            else:
                self._device.copy(tensors.to_device(result, self._device), buffer)
        return [place(result) if buffer is None else buffer for buffer, result in pairs]

    def _overlapping(self, values: Sequence[Any], first_buffer: int) -> Iterator[tuple[int, int]]:
        """Pairs of positions whose tensors share memory, of which the later is a buffer's.

        The tensors are swept in the order of their addresses, so only those whose spans meet are compared.
        """
        on_host = [(*byte_bounds(x), i) for i, x in enumerate(values) if isinstance(x, ndarray) and x.size]
        on_device = [(*self._device.span(x), i) for i, x in enumerate(values) if tensors.is_on_device(x)]
        for spans, overlap in (on_host, np.shares_memory), (on_device, self._device.overlaps):
            still_open: list[tuple[int, int]] = []
            for low, high, position in sorted(spans):
                still_open = [(end, other) for end, other in still_open if end > low]
                for earlier, later in (sorted((other, position)) for _, other in still_open):
                    if later >= first_buffer and overlap(values[earlier], values[later]):
                        yield earlier, later
                still_open.append((high, position))

    def _writable(self, given: Any, name: str) -> Any:
        what = f"the buffer for output {name!r}"
        elsewhere = hasattr(given, "queue") or (
            hasattr(given, "__dlpack_device__") and given.__dlpack_device__()[0] != 1
        )
        shares_memory = isinstance(given, ndarray) or (hasattr(given, "__dlpack__") and not elsewhere)
        buffer = tensors.as_tensor(given, what, self._device) if shares_memory else self._device.adopt(given)
        if buffer is None:
            raise invalid(f"{what} must be an array on the host or on {self._device}, found {type(given).__name__}")
        if isinstance(buffer, ndarray):
            if not buffer.flags.writeable:
                raise invalid(f"{what} is read-only")
            if _overlaps_itself(buffer):
                raise invalid(f"{what} overlaps itself")
        return buffer


def _overlaps_itself(array: Array) -> bool:
    span = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < span and array.size:
            return True
        span += stride * (size - 1)
    return False
