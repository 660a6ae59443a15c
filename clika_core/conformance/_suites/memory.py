"""What a Device promises about its memory, checked by calling its methods directly."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from clika_core._plugins.placement import Device
from clika_core._plugins.registry import installed
from clika_core._types import Array
from clika_core.conformance._cases import Case, Settings
from clika_core.conformance._comparison import compare, require
from clika_core.conformance._outputs import can_store

# A driver often takes another path for one element, for none, and for a large block.
SHAPES = ((), (1,), (0,), (3, 0, 2), (3, 5), (4, 4), (2, 3, 1, 2, 3), (1031, 1021))
Promise = Callable[[Device], None]
_PROMISES: list[Promise] = []


def cases() -> Iterator[Case]:
    for promise in _PROMISES:
        yield Case(f"contract/{promise.__name__}", functools.partial(_on_the_device, promise), edition=2)


def _on_the_device(promise: Promise, settings: Settings) -> None:
    promise(installed().resolve(settings.device)[0])


def _promise(function: Promise) -> Promise:
    _PROMISES.append(function)
    return function


def _samples() -> Iterator[Array]:
    rng = np.random.default_rng(0)
    return (np.array(rng.uniform(1, 2, shape), np.float32) for shape in SHAPES)


def _zeros_like(device: Device, array: Array) -> object:
    return device.upload(np.zeros_like(array))


@_promise
def transfers_keep_every_value(device: Device) -> None:
    arrays = [np.array([True, False, True])]
    for name in ("int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"):
        integers = np.iinfo(name)
        arrays.append(np.array([integers.min, integers.min + 1, 1, integers.max - 1, integers.max], integers.dtype))
    for floats in map(np.finfo, ("float16", "float32", "float64")):
        extremes = [floats.max, floats.min, floats.smallest_normal, 1 + floats.eps, np.nan, np.inf, -np.inf]
        arrays.append(np.array(extremes, floats.dtype))
    for array in arrays:
        if can_store(device, array.dtype):
            compare(f"{array.dtype} uploaded, copied and downloaded", _round_trip(device, array), array)


@_promise
def transfers_take_any_shape_and_strides(device: Device) -> None:
    for array in _samples():
        repeated, transposed = np.broadcast_to(array, (2, *array.shape)), array.T
        sliced = [array[::2], array[1:], array[::-1], array[..., 1:], array[..., ::2]] if array.ndim else []
        for view in (array, transposed, repeated, *sliced):
            compare(f"an array with the strides {view.strides}", _round_trip(device, view), view)


def _round_trip(device: Device, array: Array) -> Array:
    return device.download(device.copy(device.upload(array)))


@_promise
def an_upload_is_a_copy(device: Device) -> None:
    for array in _samples():
        given = array.copy()
        first = device.upload(given)
        given[...] = 0
        second = device.upload(given)
        compare("a tensor whose host array has changed since", device.download(first), array)
        compare("a second upload of the changed array", device.download(second), given)


@_promise
def a_download_is_a_copy(device: Device) -> None:
    for array in _samples():
        tensor = device.upload(array.copy())
        first = device.download(tensor)
        require(first.flags.writeable, "a downloaded array is read-only")
        first[...] = 0
        second = device.download(tensor)
        device.copy(_zeros_like(device, array), tensor)
        compare("a tensor downloaded after it changed", device.download(tensor), np.zeros_like(array))
        compare("an earlier download", second, array)


@_promise
def a_copy_is_independent(device: Device) -> None:
    for array in _samples():
        source, target = device.upload(array.copy()), _zeros_like(device, array)
        fresh, filled = device.copy(source), device.copy(source, target)
        device.copy(_zeros_like(device, array), source)
        copies = [device.download(tensor) for tensor in (fresh, filled, target)]
        compare("copies of a tensor that has changed since", copies, [array] * 3)


@_promise
def an_adopted_tensor_shares_its_memory(device: Device) -> None:
    require(device.adopt("no tensor") is None, "adopt takes a string for a tensor")
    for array in _samples():
        tensor = _zeros_like(device, array)
        adopted = device.adopt(tensor)
        require(adopted is not None, "adopt refuses the device's own tensor")
        device.copy(device.upload(array), adopted)
        compare("a tensor that was written through its adopted form", device.download(tensor), array)


@_promise
def many_tensors_live_at_once(device: Device) -> None:
    """Finds a pool of buffers that hands one out again while it is in use."""
    arrays = [np.full((3, 5), number, np.float32) for number in range(300)]
    tensors = [device.upload(array) for array in arrays]
    compare("the tensors", [device.download(tensor) for tensor in tensors], arrays)


@_promise
def transfers_are_ordered_on_a_stream(device: Device) -> None:
    stream = device.stream()
    for array in _samples():
        with device.activate(stream):
            given = array.copy()
            tensor = device.upload(given)
            given[...] = 0
            compare("a download right after an upload", device.download(tensor), array)
            compare("a download right after a copy", device.download(device.copy(tensor)), array)
            last = device.upload(array)
        stream.synchronize()
        compare("a download after the stream was synchronized", device.download(last), array)
