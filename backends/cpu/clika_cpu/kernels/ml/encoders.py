"""Operators that translate categories, and convert between tensors and maps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import require_choice
from clika_cpu.kernels.lookup import ABSENT, key_finder
from clika_cpu.kernels.ml import ml_kernel
from clika_cpu.kernels.ml.scores import class_labels, feature_rows
from clika_cpu.kernels.refusals import require_within

Encoder = Callable[[Array], Array]


def _translator(keys: Array, values: Array, default: Any) -> Encoder:
    if len(keys) != len(values):
        raise invalid(f"there must be one value for each key, found {len(values)} for {len(keys)}")
    find = key_finder(keys)
    table = np.append(values, np.array([default], values.dtype))  # ABSENT indexes the last entry
    return lambda x: table[find(x.ravel())].reshape(x.shape)


@ml_kernel("CategoryMapper", factory=True)
def category_mapper(
    *,
    cats_strings: tuple[str, ...],
    cats_int64s: tuple[int, ...],
    default_string: str = "_Unused",
    default_int64: int = -1,
) -> Encoder:
    strings, integers = np.array(cats_strings, object), np.array(cats_int64s, np.int64)
    to_integers = _translator(strings, integers, default_int64)
    to_strings = _translator(integers, strings, default_string)
    return lambda x: to_integers(x) if x.dtype == object else to_strings(x)


@ml_kernel("LabelEncoder", factory=True)
def label_encoder(
    *,
    classes_strings: tuple[str, ...] | None = None,
    keys_strings: tuple[str, ...] | None = None,
    keys_int64s: tuple[int, ...] | None = None,
    keys_floats: tuple[float, ...] | None = None,
    keys_tensor: Array | None = None,
    values_strings: tuple[str, ...] | None = None,
    values_int64s: tuple[int, ...] | None = None,
    values_floats: tuple[float, ...] | None = None,
    values_tensor: Array | None = None,
    default_string: str = "_Unused",
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Array | None = None,
) -> Encoder:
    if classes_strings is not None:  # version 1 maps between labels and their positions
        positions = tuple(range(len(classes_strings)))
        return category_mapper(
            cats_strings=classes_strings,
            cats_int64s=positions,
            default_string=default_string,
            default_int64=default_int64,
        )
    keys = _the_one_given("keys", keys_strings, keys_int64s, keys_floats, keys_tensor)
    values = _the_one_given("values", values_strings, values_int64s, values_floats, values_tensor)
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    return _translator(keys, values, default if default_tensor is None else default_tensor.item())


def _the_one_given(name: str, strings: Any, integers: Any, floats: Any, tensor: Any) -> Array:
    forms = ((strings, object), (integers, np.int64), (floats, np.float32), (tensor, None))
    given = [np.array(value, dtype).ravel() for value, dtype in forms if value is not None]
    if len(given) != 1:
        raise invalid(f"exactly one of the {name}_* attributes must be given, found {len(given)}")
    return given[0]


@ml_kernel("OneHotEncoder", factory=True)
def one_hot_encoder(
    *, cats_strings: tuple[str, ...] = (), cats_int64s: tuple[int, ...] = (), zeros: int = 1
) -> Encoder:
    categories = class_labels(cats_strings, cats_int64s)
    find = key_finder(categories)

    def encode(x: Array) -> Array:
        positions = find(np.trunc(x) if x.dtype.kind == "f" else x)
        if not zeros and (unknown := x[positions == ABSENT]).size:
            raise invalid(f"{unknown.item(0)!r} is not among the categories, and zeros is 0")
        return (positions[..., None] == np.arange(len(categories))).astype(np.float32)

    return encode


@ml_kernel("ZipMap", factory=True)
def zip_map(
    *, classlabels_strings: tuple[str, ...] = (), classlabels_int64s: tuple[int, ...] = ()
) -> Callable[[Array], list[dict[Any, float]]]:
    labels = class_labels(classlabels_strings, classlabels_int64s).tolist()

    def label_rows(x: Array) -> list[dict[Any, float]]:
        rows = feature_rows(x)
        if rows.shape[1] != len(labels):
            raise invalid(f"the input must have a column for each of {len(labels)} labels, found {rows.shape[1]}")
        return [dict(zip(labels, row, strict=True)) for row in rows.tolist()]

    return label_rows


@ml_kernel("DictVectorizer", factory=True)
def dict_vectorizer(
    *, string_vocabulary: tuple[str, ...] = (), int64_vocabulary: tuple[int, ...] = ()
) -> Callable[[dict[Any, Any]], Array]:
    vocabulary = class_labels(string_vocabulary, int64_vocabulary)
    find = key_finder(vocabulary)

    def vectorize(x: dict[Any, Any]) -> Array:
        # Keys outside the vocabulary are dropped, as scikit-learn's vectorizer drops them.
        positions, values = find(np.array(list(x), vocabulary.dtype)), _map_values(list(x.values()))
        row = np.full((1, len(vocabulary)), "" if values.dtype == object else 0, values.dtype)
        row[0, positions[positions != ABSENT]] = values[positions != ABSENT]
        return row

    return vectorize


def _map_values(values: list[Any]) -> Array:
    """A map's values as a tensor. Python's own floats stand for ONNX's `float`."""
    if not values or type(values[0]) is float:
        return np.array(values, np.float32)
    return np.array(values, object if isinstance(values[0], str) else None)


@ml_kernel("CastMap")
def cast_map(x: dict[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Array:
    require_choice("cast_to", cast_to, ("TO_FLOAT", "TO_INT64", "TO_STRING"))
    require_choice("map_form", map_form, ("DENSE", "SPARSE"))
    keys = sorted(x)
    values = _map_values([x[key] for key in keys])
    if cast_to == "TO_STRING":
        values = values if values.dtype == object else np.char.mod("%f", values).astype(object)
    else:
        values = values.astype(np.float32 if cast_to == "TO_FLOAT" else np.int64)
    if map_form == "DENSE":
        return values[None]
    require_within("the map's keys", np.array(keys), max_map - 1)
    row = np.full((1, max_map), "0" if values.dtype == object else 0, values.dtype)
    row[0, keys] = values
    return row
