"""ONNX's element types, as a table of our own, because importing onnx takes longer than a warm start."""

import functools

import numpy as np

from clika_core._errors import invalid

#: The code of each type, its name in ONNX, and its name in numpy or ml_dtypes.
_TYPES = (
    (1, "FLOAT", "float32"),
    (2, "UINT8", "uint8"),
    (3, "INT8", "int8"),
    (4, "UINT16", "uint16"),
    (5, "INT16", "int16"),
    (6, "INT32", "int32"),
    (7, "INT64", "int64"),
    (8, "STRING", "object"),
    (9, "BOOL", "bool"),
    (10, "FLOAT16", "float16"),
    (11, "DOUBLE", "float64"),
    (12, "UINT32", "uint32"),
    (13, "UINT64", "uint64"),
    (14, "COMPLEX64", "complex64"),
    (15, "COMPLEX128", "complex128"),
    (16, "BFLOAT16", "bfloat16"),
    (17, "FLOAT8E4M3FN", "float8_e4m3fn"),
    (18, "FLOAT8E4M3FNUZ", "float8_e4m3fnuz"),
    (19, "FLOAT8E5M2", "float8_e5m2"),
    (20, "FLOAT8E5M2FNUZ", "float8_e5m2fnuz"),
    (21, "UINT4", "uint4"),
    (22, "INT4", "int4"),
    (23, "FLOAT4E2M1", "float4_e2m1fn"),
    (24, "FLOAT8E8M0", "float8_e8m0fnu"),
    (25, "UINT2", "uint2"),
    (26, "INT2", "int2"),
    (27, "FLOAT6E2M3", "float6_e2m3fn"),
    (28, "FLOAT6E3M2", "float6_e3m2fn"),
)
_LAST_OF_NUMPY = 15
_DTYPE_NAMES = {code: dtype_name for code, _, dtype_name in _TYPES}

#: By the type's name in ONNX.
TYPE_CODES = {name: code for code, name, _ in _TYPES}


@functools.cache
def element_type(code: int) -> np.dtype:
    """The dtype for an ONNX element type code, as attributes such as Cast's `to` hold. Strings are `object`.

    Any other number is INVALID_ARGUMENT.
    """
    if code not in _DTYPE_NAMES:
        raise invalid(f"{code} is not an ONNX element type")
    if code <= _LAST_OF_NUMPY:
        return np.dtype(_DTYPE_NAMES[code])
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, _DTYPE_NAMES[code]))
