"""DequantizePacked, which decodes the block formats of GGUF files."""

import math
from collections.abc import Sequence

import numpy as np

from clika_core.backend import Array, element_type, invalid
from clika_cpu.kernels.arguments import checked_shape, require_choice, require_shape
from clika_cpu.kernels.gguf import grid_formats, scalar_formats
from clika_cpu.kernels.registry import kernel

FORMATS = {**scalar_formats.formats, **grid_formats.formats}
BLOCKS_AT_ONCE = 1024  # keeps the decoders' temporaries in the cache


@kernel("DequantizePacked")
def dequantize_packed(x: Array, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Array:
    require_choice("format", format, FORMATS)
    block, dtype = FORMATS[format], element_type(output_dtype)
    require_choice("output_dtype", dtype.name, ("float32", "float16", "bfloat16", "float64"))
    require_choice("the input's type", x.dtype.name, ("uint8",))
    if not shape or shape[-1] % block.elements:
        raise invalid(f"the last size of shape {list(shape)} must be a multiple of {block.elements}")
    count = math.prod(checked_shape(shape, dtype)) // block.elements
    require_shape("the payload", x, [count * block.layout.itemsize])
    records = np.ascontiguousarray(x).view(block.layout)
    result = np.empty((count, block.elements), dtype)
    for first in range(0, count, BLOCKS_AT_ONCE):
        result[first : first + BLOCKS_AT_ONCE] = block.decode(records[first : first + BLOCKS_AT_ONCE])
    return result.reshape(shape)
