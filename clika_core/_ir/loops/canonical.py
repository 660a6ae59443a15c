"""Brings a loop into the form that is quickest to walk: few axes, in the order of memory."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence

import attrs

from clika_core._ir import dims
from clika_core._ir.dims import Dim
from clika_core._ir.loops.expressions import NotAView
from clika_core._ir.loops.kernels import Loop, strides_in
from clika_core._ir.loops.views import Strides, coalesce


def canonical(loop: Loop) -> Loop:
    """The same loop with few axes, in the order of memory, and with the reduced axes last.

    At least one axis is not reduced. An axis keeps several factors only where the views divide it differently.
    """
    for axis in reversed(range(len(loop.shape))):
        loop = _split(loop, axis)
    views = strides_in(loop.stores)

    def slowness(axis: int) -> tuple[bool, int]:
        stride = next((view.axes[axis][-1].stride for view in views if view.varies(axis)), 0)
        return axis in loop.reduced, -abs(dims.nominal(stride))

    order = sorted((axis for axis, extent in enumerate(loop.shape) if extent != 1), key=slowness)
    groups: list[list[int]] = []
    for axis in order:
        outer = groups[-1][-1] if groups else None
        same_kind = outer is not None and (outer in loop.reduced) == (axis in loop.reduced)
        if outer is not None and same_kind and all(len(coalesce(v.axes[outer] + v.axes[axis])) <= 1 for v in views):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    if not groups or groups[0][0] in loop.reduced:
        groups.insert(0, [])

    def merge(strides: Strides) -> Strides:
        return Strides(
            tuple(coalesce(f for axis in group for f in strides.axes[axis]) for group in groups), strides.offset
        )

    shape = [dims.product(loop.shape[axis] for axis in group) for group in groups]
    reduced = [position for position, group in enumerate(groups) if group and group[0] in loop.reduced]
    return _changed(loop, merge, shape, reduced)


def _split(loop: Loop, axis: int) -> Loop:
    """Cut the axis into the factors of one view that every other view can follow, and those again."""
    candidates = {tuple(f.extent for f in view.axes[axis]): None for view in strides_in(loop.stores)}
    for extents in (extents for extents in candidates if len(extents) > 1):
        added = len(extents) - 1
        reduced = [other + added * (other > axis) for other in loop.reduced if other != axis]
        reduced += range(axis, axis + len(extents)) if axis in loop.reduced else ()
        shape = (*loop.shape[:axis], *extents, *loop.shape[axis + 1 :])
        with contextlib.suppress(NotAView):
            loop = _changed(loop, operator.methodcaller("split", axis, extents), shape, reduced)
            for part in reversed(range(axis, axis + len(extents))):
                loop = _split(loop, part)
            break
    return loop


def _changed(
    loop: Loop, change: Callable[[Strides], Strides | None], shape: Sequence[Dim], reduced: Sequence[int]
) -> Loop:
    stores = tuple(store.restride(change) for store in loop.stores)
    return attrs.evolve(loop, shape=tuple(shape), stores=stores, reduced=tuple(sorted(reduced)))
