"""Makes up inputs that a model accepts, from its declarations and the names that exporters commonly use."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from clika_core._errors import invalid
from clika_core._frontend.files.specs import spec_of
from clika_core._types import Array, TensorSpec

Shape = tuple[int, ...]

_TOKENS, _FRAMES, _IMAGE_SIDE, _SAMPLE_RATE = 16, 128, 224, 16_000
_WORDS = np.array(["red", "green", "blue", "one", "two", "three"], object)
_KEEPS_VALUES = {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Expand"}


class RandomInputs:
    """For a prepared graph. Dimensions of one name agree with each other, with the given `shapes` and with `sizes`."""

    def __init__(self, graph: ir.Graph, shapes: Mapping[str, Shape], sizes: Mapping[str, int], seed: int) -> None:
        self._values = {value.name: value for value in graph.inputs if not value.is_initializer()}
        self._specs = [spec_of(value) for value in self._values.values()]
        self._shapes, self._asked, self._rng = dict(shapes), sizes, np.random.default_rng(seed)
        self._sizes: dict[str | None, int] = {}
        for spec in reversed(self._specs):
            self._sizes.update(zip(spec.dim_names, shapes.get(spec.name, ()), strict=False))
        self._sizes.update(sizes.items())
        # Masks go last, as they span the other inputs.
        for spec in sorted(self._specs, key=_is_mask):
            if spec.name not in shapes:
                self._shapes[spec.name] = self._choose_shape(spec)

    def make(self, name: str) -> Any:
        spec, shape = spec_of(self._values[name]), self._shapes[name]
        if spec.dtype is None or spec.kind == "map":
            raise invalid(f"cannot make up a value for input {spec}")
        usual = None if spec.dtype == object else self._usual_elements(spec, shape)
        elements = self._random_elements(spec, shape) if usual is None else usual
        tensor = np.broadcast_to(elements, shape).astype(spec.dtype, order="C")
        return [tensor, tensor.copy()] if spec.kind == "sequence" else tensor

    def _choose_shape(self, spec: TensorSpec) -> Shape:
        if spec.dims is None:
            raise invalid(f"input {spec.name!r} has no declared shape: give one with --shape, or a file with --input")
        shape = list(spec.dims)
        for axis, name in enumerate(spec.dim_names):
            if shape[axis] == TensorSpec.DYNAMIC_DIM:
                default = _default_size(spec, axis)
                shape[axis] = default if name in (None, "?") else self._sizes.setdefault(name, default)
        if _is_mask(spec) and len(shape) > 1 and spec.dims[-1] == TensorSpec.DYNAMIC_DIM and self._spans_all(spec):
            shape[-1] = self._past_length() + self._new_length() or shape[-1]
        return tuple(shape)

    def _spans_all(self, mask: TensorSpec) -> bool:
        """Whether a mask is as long as the past and the new tokens together."""
        name = mask.dim_names[-1]
        if _named(mask, "encoder"):
            return False
        if name is not None and any(name in spec.dim_names for spec in self._specs if not _is_mask(spec)):
            # Many exporters give it the name of the new tokens' length all the same.
            return any(map(_is_cache, self._specs))
        return name not in self._asked

    def _past_length(self) -> int:
        """How many tokens a decoder's cache holds; 0 if it has a fixed size."""
        return next((size for spec in self._specs if _is_cache(spec) for size in self._dynamic_sizes(spec)[-1:]), 0)

    def _new_length(self) -> int:
        """The length of the first input that is a batch of sequences; 0 if there is none."""
        for spec in self._specs:
            shape = self._shapes.get(spec.name, ())
            if len(shape) > 1 and not (_is_cache(spec) or _is_mask(spec) or _named(spec, "encoder")):
                return [shape[1], *self._dynamic_sizes(spec)][-1]
        return 0

    def _dynamic_sizes(self, spec: TensorSpec) -> list[int]:
        """Other than the batch size."""
        pairs = list(zip(spec.dims or (), self._shapes[spec.name], strict=False))
        return [size for declared, size in pairs[1:] if declared == TensorSpec.DYNAMIC_DIM]

    def _usual_elements(self, spec: TensorSpec, shape: Shape) -> Array | int | None:
        """For an input that steers the model, where random numbers would make no sense."""
        if _is_mask(spec):
            return 0 if _named(spec, "padding_mask") else 1
        if _named(spec, "use_cache"):
            return self._past_length() > 0
        if _named(spec, "scale|speed|temperature") and math.prod(shape) <= 4:
            return 1
        if not _is_integer(spec):
            return None
        if _named(spec, "position") and shape:
            return self._past_length() + np.arange(shape[-1])
        if _named(spec, "token_type|segment"):
            return 0
        if _named(spec, "^sr$|sampl.*rate"):
            return _SAMPLE_RATE
        if _is_length(spec):
            return self._past_length() if _named(spec, "past") else self._new_length() or _TOKENS
        return None

    def _random_elements(self, spec: TensorSpec, shape: Shape) -> Any:
        if spec.dtype == object:
            return _WORDS[self._rng.integers(len(_WORDS), size=shape)]
        if spec.dtype == bool:
            return self._rng.integers(2, size=shape)
        if not _is_integer(spec):
            return self._rng.standard_normal(shape, np.float32)
        limit = np.iinfo(str(spec.dtype)).max + 1
        if (rows := _table_rows(self._values[spec.name])) is not None:
            return self._rng.integers(min(rows, limit), size=shape)
        # Bytes are pixels. Wider integers may be sizes, counts or divisors, which small positive numbers suit.
        return self._rng.integers(limit, size=shape) if limit <= 256 else self._rng.integers(1, 4, shape)


def _default_size(spec: TensorSpec, axis: int) -> int:
    dims, name = spec.dims or (), (spec.dim_names[axis] or "").lower()
    if "batch" in name or (axis == 0 and (len(dims) > 1 or _is_length(spec)) and "seq" not in name):
        return 1
    if _is_cache(spec):
        return 0
    if _is_integer(spec) and spec.dtype != np.uint8:
        return _TOKENS
    if len(dims) == 4:
        return 3 if "channel" in name or (axis == 1 and dims[3] not in (1, 3, 4)) else _IMAGE_SIDE
    if "sample" in name or (len(dims) <= 2 and _named(spec, "audio|wav|input_values")):
        return _SAMPLE_RATE
    return _FRAMES if len(dims) == 3 else _TOKENS


def _table_rows(indices: ir.Value) -> int | None:
    """The length of the shortest table that a value indexes, counting an unknown one as 1."""
    values, lengths = [indices], []
    for value in values:
        for node, slot in value.uses():
            if node.op_type in _KEEPS_VALUES and slot == 0:
                values += node.outputs
            elif node.op_type.startswith("Gather") and slot == 1 and (table := node.inputs[0]) is not None:
                axis = node.attributes["axis"].value if "axis" in node.attributes else 0
                dims = _dims_of(table)
                lengths.append(max(dims[axis], 1) if axis in range(-len(dims), len(dims)) else 1)
    return min(lengths, default=None)


def _dims_of(table: ir.Value) -> Shape:
    producer = table.producer()
    if producer is not None and producer.op_type in ("DequantizeLinear", "Cast") and producer.inputs:
        table = producer.inputs[0] or table
    constant = ir.convenience.get_const_tensor(table)
    return (spec_of(table).dims or ()) if constant is None else tuple(constant.shape.numpy())


def _named(spec: TensorSpec, pattern: str) -> bool:
    return re.search(pattern, spec.name, re.IGNORECASE) is not None


def _is_integer(spec: TensorSpec) -> bool:
    return spec.dtype is not None and spec.dtype.kind in "iu"


def _is_mask(spec: TensorSpec) -> bool:
    return _named(spec, "mask")


def _is_length(spec: TensorSpec) -> bool:
    return _named(spec, "length|_lens?$") and len(spec.dims or ()) <= 1


def _is_cache(spec: TensorSpec) -> bool:
    return _named(spec, "past|cache") and not _named(spec, "encoder|cross") and len(spec.dims or ()) >= 3
