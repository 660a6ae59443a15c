"""The geometry of a kernel that slides over an image, shared by convolution and pooling."""

from collections.abc import Sequence

import attrs
from numpy.lib.stride_tricks import sliding_window_view

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import require_choice, require_rank
from clika_cpu.kernels.padding import framed

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
Sizes = Sequence[int] | None


@attrs.frozen
class Sweep:
    """How a kernel moves along one spatial axis."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def room(self) -> int:
        """How far the kernel can move."""
        return self.before + self.size + self.after - self.span

    @property
    def outputs(self) -> int:
        if not self.ceil_mode:
            return self.room // self.stride + 1
        # Windows that would start in the trailing padding are left out.
        return min(-(-self.room // self.stride) + 1, -(-(self.before + self.size) // self.stride))

    @property
    def margins(self) -> tuple[int, int]:
        """The padding that makes the windows fit exactly; even an empty sweep gets room for one."""
        return self.before, max(self.outputs - 1, 0) * self.stride + self.span - self.before - self.size

    def windows(self, padded: Array, axis: int) -> Array:
        """A view in which `axis` counts windows, and a new last axis their taps."""
        cuts = [slice(None)] * axis + [slice(0, self.outputs * self.stride, self.stride)]
        return sliding_window_view(padded, self.span, axis)[tuple(cuts)][..., :: self.dilation]


def per_axis(name: str, values: Sizes, count: int, least: int) -> Sequence[int]:
    """An attribute with `count` entries, all of which default to the least that is allowed."""
    if not values:
        return [least] * count
    if len(values) != count or min(values) < least:
        raise invalid(f"{name} must be {count} integers of at least {least}, found {list(values)}")
    return values


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    """Padding shared between both ends of an axis."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def stated_sweeps(x: Array, kernel_shape: Sequence[int], strides: Sizes, dilations: Sizes, pads: Sizes) -> list[Sweep]:
    """The attributes, checked and grouped by spatial axis."""
    require_rank("the input", x, 3)
    rank = x.ndim - 2
    if not kernel_shape:
        raise invalid(f"the kernel must have {rank} spatial axes, found none")
    pads = per_axis("pads", pads, 2 * rank, 0)
    columns = (
        per_axis("the kernel's shape", kernel_shape, rank, 1),
        per_axis("strides", strides, rank, 1),
        per_axis("dilations", dilations, rank, 1),
    )
    return list(map(Sweep, x.shape[2:], *columns, pads[:rank], pads[rank:]))


def convolution_sweeps(stated: Sequence[Sweep], auto_pad: str) -> list[Sweep]:
    return [_fitting(_auto_padded(sweep, auto_pad), min(sweep.size, 1)) for sweep in stated]


def pooling_sweeps(stated: Sequence[Sweep], auto_pad: str, ceil_mode: int) -> list[Sweep]:
    """A kernel that overhangs its input by less than a stride still gives one window, as in ONNX's shape inference."""
    rounds_up = bool(ceil_mode) and auto_pad == "NOTSET"
    padded = (_auto_padded(sweep, auto_pad) for sweep in stated)
    return [_fitting(attrs.evolve(sweep, ceil_mode=rounds_up or sweep.room < 0), 0) for sweep in padded]


def _auto_padded(sweep: Sweep, auto_pad: str) -> Sweep:
    require_choice("auto_pad", auto_pad, AUTO_PADS)
    if auto_pad == "NOTSET":
        return sweep
    needed = (sweep.size - 1) // sweep.stride * sweep.stride + sweep.span - sweep.size
    before, after = (0, 0) if auto_pad == "VALID" else halves(max(needed, 0), auto_pad)
    return attrs.evolve(sweep, before=before, after=after)


def _fitting(sweep: Sweep, least_outputs: int) -> Sweep:
    if sweep.outputs < least_outputs:
        raise invalid(f"a kernel that spans {sweep.span} does not fit a padded axis of {sweep.span + sweep.room}")
    return sweep


def padded_image(x: Array, sweeps: Sequence[Sweep], fill: float) -> Array:
    return framed(x, [(0, 0), (0, 0), *(sweep.margins for sweep in sweeps)], fill)


def patches(x: Array, sweeps: Sequence[Sweep], fill: float) -> Array:
    """Every window of `x`, as a view of shape (batch, channels, *outputs, *taps)."""
    view = padded_image(x, sweeps, fill)
    for axis, sweep in enumerate(sweeps, 2):
        view = sweep.windows(view, axis)
    return view
