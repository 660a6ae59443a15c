"""Plans as JSON. Decoding builds only the records that are listed here, and so runs no code of the file's."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from clika_core._ir import dims, plan
from clika_core._ir.nodes import Node
from clika_core._types import Array, TensorSpec

_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        *(plan.Plan, plan.KeptPlans, plan.PlanStep, plan.Summary, plan.Conditions, plan.Measurement, plan.TensorForm),
        *(plan.Body, plan.Check, plan.CallProgram, plan.CallKernel, plan.Pack, plan.Move, plan.Copy, plan.FromSizes),
        *(plan.GiveUp, plan.ProgramImage, plan.PackedWeight, dims.Atom),
    )
}
_PLAIN = (type(None), bool, int, float, str)


class Unstorable(Exception):
    """A plan holds something that lives in this process only, such as a live program or a device's memory."""


def encode(value: Any, place_array: Callable[[Array], int], place_bytes: Callable[[bytes], int]) -> bytes:
    """Whatever JSON has no type for becomes an object with one key, which names its type."""

    def plain(item: Any) -> Any:
        kind = type(item)
        if kind in _PLAIN:
            return item
        if kind is tuple:
            return [*map(plain, item)]
        if kind is list:
            return {"list": [*map(plain, item)]}
        if kind is dict:
            return {"dict": [[plain(key), plain(entry)] for key, entry in item.items()]}
        if _RECORDS.get(kind.__name__) is kind:
            return {kind.__name__: [*map(plain, item)]}
        if kind is Node:
            return {"node": [item.op_type, item.domain, item.name, item.index]}
        if kind is bytes:
            return {"bytes": [place_bytes(item)]}
        if kind is dims.Sym:
            return {"dim": plain(tuple(item.terms.items()))}
        if kind is TensorSpec:
            return {"spec": plain((item.name, item.dtype, item.dims, item.dim_names, item.kind))}
        if isinstance(item, np.dtype):
            return {"dtype": [dtype_name(item)]}
        if isinstance(item, np.generic):
            return {"scalar": [plain(np.asarray(item))]}
        if kind is np.ndarray and item.dtype == object:
            return {"objects": [item.shape, [*map(plain, item.flat)]]}
        if kind is np.ndarray:
            return {"array": [place_array(item)]} if item.size else {"empty": plain((item.shape, item.dtype))}
        raise Unstorable(f"a {kind.__name__}")

    return json.dumps(plain(value), separators=(",", ":")).encode()


def decode(text: bytes, array_at: Callable[[int], Array], bytes_at: Callable[[int], bytes]) -> Any:
    builders: Mapping[str, Callable[..., Any]] = {
        **_RECORDS,
        "list": lambda *items: [*items],
        "dict": lambda *pairs: dict(pairs),
        "node": lambda op_type, domain, name, index: Node(op_type, [], [], domain=domain, name=name, index=index),
        "bytes": bytes_at,
        "dim": lambda *terms: dims.Sym(dict(terms)),
        "spec": TensorSpec,
        "dtype": dtype_named,
        "scalar": lambda array: array[()],
        "objects": lambda shape, items: np.array(items, object).reshape(shape),
        "array": array_at,
        "empty": np.empty,
    }

    def build(pairs: list[tuple[str, list[Any]]]) -> Any:
        ((kind, fields),) = pairs
        return builders[kind](*_as_tuples(fields))

    # The value is wrapped, so that an array at the top becomes a tuple like any other.
    return json.loads(b'{"list":[' + text + b"]}", object_pairs_hook=lambda pairs: _Built(build(pairs))).value[0]


class _Built:
    """Marks what is decoded already, which tells a list from a JSON array."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def _as_tuples(items: list[Any]) -> tuple[Any, ...]:
    return tuple([x.value if type(x) is _Built else _as_tuples(x) if type(x) is list else x for x in items])


def dtype_name(dtype: np.dtype) -> str:
    if dtype.fields is not None:
        raise Unstorable("an array of records")
    return dtype.str if dtype.isbuiltin != 2 else dtype.name


def dtype_named(name: str) -> np.dtype:
    if name[0] in "<>|":
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))
