"""Makes up inputs that a model accepts, from its declarations and the names that exporters commonly use."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from clika_core._errors import invalid
from clika_core._types import Array, TensorSpec

Shape = tuple[int, ...]

_TOKENS, _FRAMES, _IMAGE_SIDE, _SAMPLE_RATE = 16, 128, 224, 16_000
_WORDS = np.array(["red", "green", "blue", "one", "two", "three"], object)
_KEEPS_VALUES = {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Expand"}


def choose_shapes(
    specs: Sequence[TensorSpec], known: Mapping[str, Shape], sizes: Mapping[str, int]
) -> dict[str, Shape]:
    """A shape for every input. Dimensions of one name agree with each other, with `known` shapes and with `sizes`."""
    bound = dict(sizes)
    for spec in specs:
        bound = dict(zip(spec.dim_names, known.get(spec.name, ()), strict=False)) | bound
    shapes = {spec.name: known[spec.name] for spec in specs if spec.name in known}
    # Masks go last, as they span the other inputs.
    for spec in sorted(specs, key=_is_mask):
        if spec.name not in shapes:
            shapes[spec.name] = _shape_of(spec, specs, shapes, bound, sizes)
    return shapes


def _shape_of(
    spec: TensorSpec,
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, Shape],
    bound: dict[Any, int],
    sizes: Mapping[str, int],
) -> Shape:
    if spec.dims is None:
        raise invalid(f"input {spec.name!r} has no declared shape: give one with --shape, or a file with --input")
    shape = []
    for axis, (size, name) in enumerate(zip(spec.dims, spec.dim_names, strict=True)):
        if size < 0 and name in (None, "?"):
            size = _default_size(spec, axis)
        elif size < 0:
            size = bound.setdefault(name, _default_size(spec, axis))
        shape.append(size)
    if _is_mask(spec) and len(shape) > 1 and spec.dims[-1] < 0 and "encoder" not in spec.name:
        length, has_cache = spec.dim_names[-1], any(map(_is_cache, specs))
        is_own_name = not any(length in other.dim_names for other in specs if not _is_mask(other))
        if (has_cache or is_own_name or length is None) and not (is_own_name and length in sizes):
            shape[-1] = _past_length(specs, shapes) + _new_length(specs, shapes) or shape[-1]
    return tuple(shape)


def _default_size(spec: TensorSpec, axis: int) -> int:
    assert spec.dims is not None
    name, rank = (spec.dim_names[axis] or "").lower(), len(spec.dims)
    if "batch" in name or (axis == 0 and (rank > 1 or _named(spec, "length|_lens?$")) and "seq" not in name):
        return 1
    if _is_cache(spec):
        return 0
    if _is_integer(spec) and spec.dtype != np.uint8:
        return _TOKENS
    if rank == 4:
        return 3 if "channel" in name or (axis == 1 and spec.dims[3] not in (1, 3, 4)) else _IMAGE_SIDE
    if "sample" in name or (rank <= 2 and _named(spec, "audio|wav|input_values")):
        return _SAMPLE_RATE
    return _FRAMES if rank == 3 else _TOKENS


def make_values(
    graph: ir.Graph, specs: Sequence[TensorSpec], shapes: Mapping[str, Shape], name: str, rng: np.random.Generator
) -> Any:
    """A value for the input `name`, which fits the `shapes` of all the inputs."""
    spec = next(spec for spec in specs if spec.name == name)
    if spec.dtype is None or spec.kind == "map":
        raise invalid(f"cannot make up a value for input {spec}")
    shape = shapes[name]
    if (usual := _usual_values(spec, specs, shapes)) is not None:
        tensor = np.broadcast_to(usual, shape).astype(spec.dtype, order="C")
    else:
        value = next(value for value in graph.inputs if value.name == name)
        tensor = np.asarray(_random_values(spec, value, shape, rng)).astype(spec.dtype)
    return [tensor, tensor.copy()] if spec.kind == "sequence" else tensor


def _usual_values(spec: TensorSpec, specs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> Array | int | None:
    """For an input that steers the model, where random numbers would make no sense."""
    shape, past = shapes[spec.name], _past_length(specs, shapes)
    if spec.dtype == object:
        return None
    if _is_mask(spec):
        return 0 if _named(spec, "padding_mask") else 1
    if _named(spec, "use_cache"):
        return past > 0
    if _named(spec, "scale|speed|temperature") and np.prod(shape) <= 4:
        return 1
    if not _is_integer(spec):
        return None
    if _named(spec, "position") and shape:
        return np.arange(past, past + shape[-1])
    if _named(spec, "token_type|segment"):
        return 0
    if _named(spec, "^sr$|sampl.*rate"):
        return _SAMPLE_RATE
    if _named(spec, "length|_lens?$") and len(shape) <= 1:
        return past if _named(spec, "past") else _new_length(specs, shapes) or _TOKENS
    return None


def _random_values(spec: TensorSpec, value: ir.Value, shape: Shape, rng: np.random.Generator) -> Any:
    if spec.dtype == object:
        return _WORDS[rng.integers(len(_WORDS), size=shape)]
    if spec.dtype == bool:
        return rng.integers(2, size=shape)
    if not _is_integer(spec):
        return rng.standard_normal(shape, np.float32)
    limit = np.iinfo(str(spec.dtype)).max + 1
    if (rows := _table_rows(value)) is not None:
        return rng.integers(min(rows, limit), size=shape)
    # Bytes are pixels. Wider integers may be sizes, counts or divisors, which small positive numbers suit.
    return rng.integers(limit, size=shape) if limit <= 256 else rng.integers(1, 4, shape)


def _table_rows(indices: ir.Value) -> int | None:
    """The length of the shortest table that a value indexes; 1 where that is not known."""
    values, lengths = [indices], []
    for value in values:
        for node, slot in value.uses():
            if node.op_type in _KEEPS_VALUES and slot == 0:
                values.append(node.outputs[0])
            elif node.op_type.startswith("Gather") and slot == 1 and (table := node.inputs[0]) is not None:
                axis, dims = node.attributes.get_int("axis", 0), _dims_of(table)
                length = dims[axis] if -len(dims) <= axis < len(dims) else None
                lengths.append(max(length, 1) if isinstance(length, int) else 1)
    return min(lengths, default=None)


def _dims_of(table: ir.Value) -> list[Any]:
    producer = table.producer()
    if producer is not None and producer.op_type in ("DequantizeLinear", "Cast") and producer.inputs:
        table = producer.inputs[0] or table
    return list((table.shape if table.const_value is None else table.const_value.shape) or ())


def _past_length(specs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> int:
    """How many tokens a decoder's cache holds, if that can vary."""
    return _length(filter(_is_cache, specs), shapes, 0)


def _new_length(specs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> int:
    """The length of the first input that is a batch of sequences; 0 if there is none."""
    sequences = [s for s in specs if len(shapes.get(s.name, ())) > 1 and not _is_cache(s) and not _is_mask(s)]
    sequences = [spec for spec in sequences if "encoder" not in spec.name]
    return _length(sequences[:1], shapes, shapes[sequences[0].name][1]) if sequences else 0


def _length(specs: Any, shapes: Mapping[str, Shape], otherwise: int) -> int:
    """The size of the last dynamic axis, other than the first, of the first input that has one."""
    for spec in specs:
        pairs = list(zip(spec.dims or (), shapes.get(spec.name, ()), strict=False))
        if dynamic := [size for declared, size in pairs[1:] if declared < 0]:
            return dynamic[-1]
    return otherwise


def _named(spec: TensorSpec, pattern: str) -> bool:
    return re.search(pattern, spec.name, re.IGNORECASE) is not None


def _is_integer(spec: TensorSpec) -> bool:
    return spec.dtype is not None and spec.dtype.kind in "iu"


def _is_mask(spec: TensorSpec) -> bool:
    return _named(spec, "mask")


def _is_cache(spec: TensorSpec) -> bool:
    return _named(spec, "past|cache") and not _named(spec, "encoder|cross") and len(spec.dims or ()) >= 3
