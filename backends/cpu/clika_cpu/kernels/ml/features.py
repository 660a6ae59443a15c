"""Operators that prepare numeric features."""

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.ml import ml_kernel
from clika_cpu.kernels.ml.scores import feature_rows
from clika_cpu.kernels.refusals import require_within


@ml_kernel("ArrayFeatureExtractor")
def array_feature_extractor(x: Array, indices: Array) -> Array:
    require_within("indices", indices, x.shape[-1] - 1)
    return np.atleast_2d(x).take(indices.ravel(), axis=-1)


@ml_kernel("Binarizer")
def binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    return (x > threshold).astype(x.dtype)


@ml_kernel("FeatureVectorizer")
def feature_vectorizer(*inputs: Array, inputdimensions: tuple[int, ...] | None = None) -> Array:
    """Each input is cut, or padded with zeros, to its width in `inputdimensions`."""
    blocks = [feature_rows(x) for x in inputs]
    if inputdimensions is not None:
        if len(inputdimensions) != len(blocks) or min(inputdimensions) < 0:
            raise invalid(
                f"inputdimensions must give the widths of {len(blocks)} inputs, found {list(inputdimensions)}"
            )
        blocks = [
            np.pad(block[:, :width], ((0, 0), (0, max(0, width - block.shape[1]))))
            for block, width in zip(blocks, inputdimensions, strict=True)
        ]
    return np.concatenate(blocks, axis=1, dtype=np.float32)


@ml_kernel("Imputer")
def imputer(
    x: Array,
    *,
    imputed_value_floats: tuple[float, ...] = (),
    imputed_value_int64s: tuple[int, ...] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    if x.dtype.kind == "f":
        missing = np.isnan(x) if np.isnan(replaced_value_float) else x == replaced_value_float
        return np.where(missing, _per_feature(imputed_value_floats, x, x.dtype, "imputed_value_floats"), x)
    return np.where(
        x == replaced_value_int64, _per_feature(imputed_value_int64s, x, x.dtype, "imputed_value_int64s"), x
    )


@ml_kernel("Normalizer")
def normalizer(x: Array, *, norm: str = "MAX") -> Array:
    wide = x.astype(np.float64)
    if norm == "MAX":
        divisor = wide.max(axis=-1, keepdims=True, initial=-np.inf)
    elif norm in ("L1", "L2"):
        divisor = np.linalg.norm(wide, 1 if norm == "L1" else 2, axis=-1, keepdims=True)
    else:
        raise invalid(f"norm must be MAX, L1 or L2, found {norm!r}")
    return (wide / np.where(divisor == 0, 1, divisor)).astype(np.float32)


@ml_kernel("Scaler")
def scaler(x: Array, *, offset: tuple[float, ...] = (0.0,), scale: tuple[float, ...] = (1.0,)) -> Array:
    single = np.dtype(np.float32)
    return ((x - _per_feature(offset, x, single, "offset")) * _per_feature(scale, x, single, "scale")).astype(single)


def _per_feature(values: tuple[float, ...], x: Array, dtype: np.dtype, name: str) -> Array:
    if len(values) != 1 and (len(values),) != x.shape[-1:]:
        raise invalid(f"{name} must have 1 entry or one per feature of the input {list(x.shape)}, found {len(values)}")
    return np.array(values, dtype).squeeze()
