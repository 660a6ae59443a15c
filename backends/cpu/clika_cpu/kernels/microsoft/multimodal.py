"""The rotary embedding of models that read images as well as text."""

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import require_choice, require_shape
from clika_cpu.kernels.attention import rotary_embedding
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.refusals import require_within


@microsoft_kernel("MRotaryEmbedding")
def multimodal_rotary_embedding(
    x: Array,
    position_ids: Array,
    cos: Array,
    sin: Array,
    *,
    mrope_section: tuple[int, ...],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,  # changes nothing in the result
    scale: float = 1.0,
) -> Array:
    """Each pair of a head turns by one of the token's three positions: in time, in height or in width."""
    require_choice("mrope_layout", mrope_layout, (0, 1))
    pairs = np.arange(rotary_embedding_dim // 2 or cos.shape[-1])
    if len(mrope_section) != 3 or min(mrope_section) < 0 or sum(mrope_section) != len(pairs):
        raise invalid(f"mrope_section must be 3 sizes that add up to {len(pairs)}, found {list(mrope_section)}")
    require_shape("position_ids", position_ids, [3, len(x), x.shape[-2]])
    require_within("positions in the cos and sin caches", position_ids, len(cos) - 1)
    in_turns = np.where(pairs // 3 < np.take(mrope_section, pairs % 3), pairs % 3, 0)
    streams = in_turns if mrope_layout else np.arange(3).repeat(mrope_section)
    positions = np.moveaxis(position_ids[streams], 0, -1)
    cos, sin = (widened(table[positions, pairs]) * scale for table in (cos, sin))
    count = num_heads or x.shape[-1] // max(1, 2 * len(pairs))
    return rotary_embedding(x, cos, sin, interleaved=interleaved, num_heads=count, rotary_embedding_dim=2 * len(pairs))
