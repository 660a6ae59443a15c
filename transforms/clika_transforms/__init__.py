"""Device-neutral graph transforms, one to a file. See docs/optimizing.md."""

from clika_core import hookimpl
from clika_core.transform import Transform
from clika_transforms import (
    fold_batch_norms,
    fold_channel_arithmetic,
    fold_constants,
    fold_pads,
    fold_shapes,
    fuse_softmaxes,
    inline_branches,
    lift_constants,
    merge_casts,
    merge_duplicates,
    merge_initializers,
    merge_reshapes,
    merge_slices,
    merge_transposes,
    remove_dead_code,
    remove_no_ops,
)

__all__ = ["CLIKA_HOOK_VERSION", "clika_transforms"]

CLIKA_HOOK_VERSION = 1

# Each one prepares the ground for those after it, so that most models are done in one or two iterations.
_IN_ORDER = (
    lift_constants.lift_constants,
    fold_shapes.fold_shapes,
    fold_constants.fold_constants,
    inline_branches.inline_branches,
    remove_no_ops.remove_no_ops,
    merge_casts.merge_casts,
    merge_transposes.merge_transposes,
    merge_reshapes.merge_reshapes,
    merge_slices.merge_slices,
    fold_pads.fold_pads,
    fold_batch_norms.fold_batch_norms,
    fold_channel_arithmetic.fold_channel_arithmetic,
    fuse_softmaxes.fuse_softmaxes,
    merge_initializers.merge_initializers,
    merge_duplicates.merge_duplicates,
    remove_dead_code.remove_dead_code,
)


@hookimpl
def clika_transforms() -> list[Transform]:
    """The priorities run down from 1000 in tens, which leaves room for others' transforms in between."""
    return [Transform(function.__name__, function, 1000 - 10 * place) for place, function in enumerate(_IN_ORDER)]
