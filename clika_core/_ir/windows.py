"""The geometry of a sliding window along one axis."""

import attrs

from clika_core._ir.dims import Dim


@attrs.frozen
class Window:
    """Output position `o` reads the input at `o * stride + tap * dilation - before`, for each tap below `size`."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    @property
    def span(self) -> int:
        """How many input positions lie from the first tap to the last, both included."""
        return (self.size - 1) * self.dilation + 1
