"""Where CPython and numpy keep the three things that a walk reads from its tuple of arrays.

Reading them there costs a call nothing for each array. The offsets are checked here, before any walk relies on them.
"""

import ctypes

import numpy as np

from clika_core import ClikaError, Status

TUPLE_ITEMS = tuple.__basicsize__
ARRAY_DATA = object.__basicsize__
# After the data come the rank, the shape, the strides, the base and the dtype.
ARRAY_FLAGS = ARRAY_DATA + 6 * 8


def _offsets_hold() -> bool:
    whole = np.zeros((3, 4))
    arrays = whole, whole[1:, ::2]
    return (
        ctypes.sizeof(ctypes.c_void_p) == 8
        and np.ndarray.__basicsize__ >= ARRAY_FLAGS + 4
        and list((ctypes.c_uint64 * 2).from_address(id(arrays) + TUPLE_ITEMS)) == [id(x) for x in arrays]
        and all(ctypes.c_uint64.from_address(id(x) + ARRAY_DATA).value == x.ctypes.data for x in arrays)
        and all(ctypes.c_int.from_address(id(x) + ARRAY_FLAGS).value == x.flags.num for x in arrays)
    )


if not _offsets_hold():
    raise ClikaError(
        Status.FAILED_PRECONDITION,
        "this Python or numpy lays out its objects in a way that generated code does not know; jit=False runs without",
    )
