"""Callers' tensors: conversion, checks against the graph's declarations, and moves between host and device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from clika_core._errors import invalid
from clika_core._ir.sequences import SharedSequence, unshared
from clika_core._plugins.placement import Device
from clika_core._types import Array, TensorSpec

_ON_HOST = (np.ndarray, dict, type(None))


def accept(given: Any, spec: TensorSpec, device: Device) -> Any:
    """An input in the form that kernels take, or the refusal that says what is wrong with it."""
    kind = spec.kind
    if kind.startswith("optional") and given is None:
        return None
    if "map" in kind:
        return _map(given, spec)
    if "sequence" in kind or (kind.startswith("optional") and _is_list_of_arrays(given)):
        if not isinstance(given, list | tuple):
            raise invalid(f"input {spec.name!r} must be a list of tensors, found {type(given).__name__}")
        return [to_host(_tensor(item, spec, device), device) for item in given]
    tensor = _tensor(given, spec, device)
    if not has_shape(tensor.shape, spec.dims):
        declared = spec.dims or ()
        lacks_batch = len(declared) == len(tensor.shape) + 1 and declared[0] in (1, TensorSpec.DYNAMIC_DIM)
        advice = "; the batch axis is missing, add it with x[None]" if lacks_batch else ""
        raise invalid(f"input {spec} was given the shape {list(tensor.shape)}{advice}")
    return tensor


def has_shape(shape: Sequence[int], declared: Sequence[int] | None) -> bool:
    """A declared rank of 0 admits any shape, as in ONNX Runtime: some exporters write an unknown rank that way."""
    return not declared or (
        len(declared) == len(shape)
        and not any(0 <= expected != found for expected, found in zip(declared, shape, strict=True))
    )


def _is_list_of_arrays(given: Any) -> bool:
    return isinstance(given, list) and all(isinstance(item, np.ndarray) for item in given)


def _map(given: Any, spec: TensorSpec) -> Any:
    if isinstance(given, list | tuple):
        return [_map(item, spec) for item in given]
    if not isinstance(given, Mapping):
        raise invalid(f"input {spec.name!r} must be a dict, found {type(given).__name__}")
    return {key: _from_python(value, spec)[()] for key, value in given.items()}


def _tensor(given: Any, spec: TensorSpec, device: Device) -> Any:
    tensor = as_tensor(given, f"input {spec.name!r}", device)
    if tensor is None:
        tensor = _from_python(given, spec)
    if isinstance(tensor, np.ndarray):
        if tensor.dtype.kind in "USTO" and spec.dtype in (None, object):
            return _strings(tensor, spec)
        if not tensor.dtype.isnative:
            tensor = tensor.astype(tensor.dtype.newbyteorder("="))
    if spec.dtype is not None and tensor.dtype != spec.dtype:
        wanted, cast = ("strings", "str") if spec.dtype == object else (spec.dtype, f"'{spec.dtype}'")
        raise invalid(f"input {spec.name!r} must be {wanted}, found {tensor.dtype}; cast it with .astype({cast})")
    return tensor


def as_tensor(given: Any, what: str, device: Device) -> Any | None:
    """A numpy array or the device's own tensor over the same memory; None for what is no tensor."""
    if isinstance(given, np.ndarray | np.generic):
        return np.asarray(given)
    if (adopted := device.adopt(given)) is not None:
        return adopted
    try:
        if hasattr(given, "__dlpack__"):
            from clika_core._runtime import dlpack  # Its types take as long to import as a small model to load.

            return dlpack.to_array(given)
        if hasattr(given, "queue") and hasattr(given, "get"):  # A PyOpenCL array has no DLPack.
            return given.get()
        return np.asarray(given) if hasattr(given, "__array__") else None
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise invalid(f"{what} cannot be read from a {type(given).__name__}: {error}") from error


def _from_python(given: Any, spec: TensorSpec) -> Array:
    """A number or nested list in the declared type, unless that would change its meaning."""
    try:
        array = np.asarray(given, object if spec.dtype == object else None)
        if spec.dtype == object and array.ndim == 0 and not isinstance(given, str | bytes):
            raise ValueError(f"found {type(given).__name__}")
        if spec.dtype is None or spec.dtype == object:
            return array
        if array.dtype.kind not in "biufcV" or (array.dtype.kind == "c" and spec.dtype.kind != "c"):
            raise ValueError(f"found {type(given).__name__ if array.ndim == 0 else 'other things than numbers'}")
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype)
        if spec.dtype.kind in "biu" and not np.array_equal(converted, array):
            raise ValueError("some values do not fit that type")
        return converted
    except (TypeError, ValueError, OverflowError) as error:
        raise invalid(f"input {spec.name!r} must be a tensor of {spec.dtype}: {error}") from error


def _strings(array: Array, spec: TensorSpec) -> Array:
    """None, NaN and numbers count as their `str`, as in ONNX Runtime: a pandas column of strings often has some."""
    items = [item.decode(errors="surrogateescape") if isinstance(item, bytes) else item for item in array.flat]
    for item in items:
        if not isinstance(item, str) and isinstance(item, Collection):
            raise invalid(f"input {spec.name!r} must hold strings, but one of its elements is a {type(item).__name__}")
    return np.array([str(item) for item in items], object).reshape(array.shape)


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [_each(function, item) for item in value]
    return value if value is None else function(value)


def is_on_device(value: Any) -> bool:
    return not isinstance(value, (*_ON_HOST, list))


def to_host(value: Any, device: Device) -> Any:
    return _each(lambda x: x if isinstance(x, (*_ON_HOST, SharedSequence)) else device.download(x), value)


def to_device(value: Any, device: Device) -> Any:
    return _each(lambda x: device.upload(x) if isinstance(x, np.ndarray) and x.dtype != object else x, unshared(value))


def copy_of(value: Any, device: Device) -> Any:
    def copy(x: Any) -> Any:
        return (
            np.array(x, order="C") if isinstance(x, np.ndarray) else dict(x) if isinstance(x, dict) else device.copy(x)
        )

    return _each(copy, unshared(value))
