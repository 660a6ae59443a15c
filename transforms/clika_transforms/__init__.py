"""Device-neutral graph transforms, one to a file. See docs/optimizing.md."""

import importlib
from typing import TYPE_CHECKING

from clika_core import hookimpl

if TYPE_CHECKING:
    from clika_core.transform import Transform

__all__ = ["CLIKA_HOOK_VERSION", "clika_transforms"]

CLIKA_HOOK_VERSION = 1

# Each one prepares the ground for those after it, so that most models are done in one or two iterations.
_IN_ORDER = (
    "lift_constants",
    "fold_shapes",
    "fold_constants",
    "inline_branches",
    "remove_no_ops",
    "merge_casts",
    "merge_transposes",
    "merge_reshapes",
    "merge_slices",
    "fold_pads",
    "fold_batch_norms",
    "fold_channel_arithmetic",
    "fuse_softmaxes",
    "merge_initializers",
    "merge_duplicates",
    "remove_dead_code",
)


@hookimpl
def clika_transforms() -> "list[Transform]":
    """The priorities run down from 1000 in tens, which leaves room for others' transforms in between.

    The transforms are imported only here, because a warm start imports every plugin and must not import ONNX.
    """
    from clika_core.transform import Transform

    functions = {name: getattr(importlib.import_module(f"{__name__}.{name}"), name) for name in _IN_ORDER}
    return [Transform(name, function, 1000 - 10 * place) for place, (name, function) in enumerate(functions.items())]
