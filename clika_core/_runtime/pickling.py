"""What a pickled ModelGraph holds. Every release must go on reading format 1."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import onnx_ir as ir

from clika_core._errors import invalid
from clika_core._frontend.files.writing import dump_model, restore_model
from clika_core._plugins.registry import installed
from clika_core._runtime.contents import Contents
from clika_core._types import CompileOptions

FORMAT = 1


def pickled(contents: Contents, ranks: Mapping[int, int] | None) -> dict[str, Any]:
    """`ranks` is None for a graph that is not finalized."""
    model, weights = dump_model(contents.get_model())
    built_in = {id(transform): transform.name for transform in installed().transforms()}
    # A finalized graph has no more use for a function of the caller's, which may not pickle.
    transforms = [built_in.get(id(t), t) for t in contents.transforms if id(t) in built_in or ranks is None]
    return {
        "format": FORMAT,
        "model": model,
        "weights": weights,
        "options": attrs.asdict(contents.options, recurse=False),
        "transforms": transforms,
        "device": str(contents.device),
        "ranks": ranks,
    }


def unpickled(state: Mapping[str, Any]) -> tuple[ir.Model, CompileOptions, list[Callable[[ir.Model], bool]]]:
    """The model, the options and the transforms. A transform that is no longer installed is left out."""
    if (found := state.get("format")) != FORMAT:
        raise invalid(f"this ModelGraph was pickled in format {found}, and this clika reads {FORMAT}")
    known = {transform.name: transform for transform in installed().transforms()}
    transforms = [known.get(t, t) for t in state["transforms"] if not isinstance(t, str) or t in known]
    return restore_model(state["model"], state["weights"]), CompileOptions(**state["options"]), transforms
