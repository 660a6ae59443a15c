"""A command's inputs: read from files, or made up."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import attrs
import numpy as np
import typer

from clika_core._cli.random_inputs import RandomInputs, Shape
from clika_core._cli.tensor_files import read_tensors
from clika_core._cli.values import ir_graph_of
from clika_core._errors import invalid
from clika_core._frontend.files.specs import spec_of
from clika_core._onnx_model import OnnxModel
from clika_core._runtime.feeds import listed
from clika_core._types import Array, TensorSpec

_option = functools.partial(typer.Option, rich_help_panel="Inputs (random unless files are given)")

_Files = Annotated[
    list[str] | None, _option("--input", "-i", metavar="[NAME=]FILE", help="A .npy, .npz or .pb file. Repeatable.")
]
_Shapes = Annotated[
    list[str] | None, _option("--shape", metavar="[NAME=]1x3x224x224", help="The shape of a random input. Repeatable.")
]
_Sizes = Annotated[
    list[str] | None, _option("--dim", metavar="NAME=SIZE", help="The size of a named dynamic dimension. Repeatable.")
]


@attrs.frozen
class InputOptions:
    """Where the inputs come from."""

    files: _Files = None
    shapes: _Shapes = None
    sizes: _Sizes = None
    fill: Annotated[bool, _option("--fill", help="Make up the inputs that the files leave out.")] = False
    seed: Annotated[int, _option(min=0, help="Of the random inputs.")] = 0

    def feeds(self, model: OnnxModel) -> dict[str, Any]:
        specs = model.inputs()
        feeds = _read_feeds(model, self.files or ())
        shapes = dict(_parse_shape(text, specs) for text in self.shapes or ())
        sizes = dict(_parse_size(text, specs) for text in self.sizes or ())
        if twice := [name for name in shapes if name in feeds]:
            raise invalid(f"input {twice[0]!r} has both a file and a --shape")
        missing = [spec.name for spec in specs if spec.name not in feeds]
        if feeds and not self.fill and (forgotten := [name for name in missing if name not in shapes]):
            raise invalid(f"no file for input {listed(forgotten)}: give one, or add --fill to make it up")
        if not missing:
            return feeds
        shapes |= {name: array.shape for name, array in feeds.items()}
        random = RandomInputs(model.compile().model.graph, shapes, sizes, self.seed)
        try:
            return feeds | {name: random.make(name) for name in missing}
        except (ValueError, OverflowError) as error:
            raise invalid(f"cannot make up inputs of that size: {error}") from error


def _read_feeds(model: OnnxModel, arguments: Sequence[str]) -> dict[str, Array]:
    """Tensors by input name. Those without a name go to the remaining inputs, in order."""
    declared = {spec.name: spec for spec in map(spec_of, ir_graph_of(model).inputs)}
    required = [spec.name for spec in model.inputs()]
    feeds: dict[str, Array] = {}
    unnamed: list[Array] = []
    for argument in arguments:
        for name, array in _read_argument(argument, list(declared)):
            if name in feeds:
                raise invalid(f"input {name!r} is given twice")
            if name:
                feeds[name] = array
            else:
                unnamed.append(array)
    free = [name for name in required if name not in feeds]
    if len(unnamed) > len(free):
        raise invalid(f"found {len(feeds) + len(unnamed)} tensors for the inputs {listed(required)}")
    feeds.update(zip(free, unnamed, strict=False))
    return {name: _typed(array, declared[name]) for name, array in feeds.items()}


def _read_argument(argument: str, names: list[str]) -> list[tuple[str, Array]]:
    """The tensors of one FILE or NAME=FILE. Either part may hold "=" itself."""
    name = max((name for name in names if argument.startswith(f"{name}=")), key=len, default="")
    path = Path(os.path.expanduser(argument.removeprefix(f"{name}=")))
    if not name and "=" in argument and not os.path.exists(path):
        raise invalid(f"the model has no input {argument.partition('=')[0]!r}; its inputs are {listed(names)}")
    tensors = read_tensors(path)
    if name:
        if name not in tensors and len(tensors) > 1:
            raise invalid(f"{path} has no array {name!r}, only {listed(list(tensors))}")
        return [(name, tensors.get(name, next(iter(tensors.values()))))]
    # np.savez numbers the arrays that it gets by position, and the name of a lone tensor is often arbitrary.
    strangers = [key for key in tensors if key not in names and not re.fullmatch(r"(arr_\d+)?", key)]
    if strangers and len(tensors) > 1:
        raise invalid(f"{path} holds {listed(strangers)}, but the model's inputs are {listed(names)}")
    return [(key if key in names else "", array) for key, array in tensors.items()]


def _typed(array: Array, spec: TensorSpec) -> Array:
    """A .npy file keeps only the width of the types that ml_dtypes adds."""
    is_bare = array.dtype.type is np.void and array.dtype.names is None
    if is_bare and spec.dtype is not None and spec.dtype.kind == "V" and spec.dtype.itemsize == array.itemsize:
        return array.view(spec.dtype)
    return array


def _parse_shape(text: str, specs: Sequence[TensorSpec]) -> tuple[str, Shape]:
    names = [spec.name for spec in specs]
    name, _, sizes = text.rpartition("=")
    if not re.fullmatch(r"[\[(]?([0-9]{1,18}([x,] ?[0-9]{1,18})*,?)?[\])]?", sizes):
        raise invalid(f"--shape takes sizes such as image=1x3x224x224, not {text!r}")
    if not name and len(names) == 1:
        name = names[0]
    if name not in names:
        raise invalid(f"--shape {text} must name one of the inputs {listed(names)}")
    return name, tuple(map(int, re.findall("[0-9]+", sizes)))


def _parse_size(text: str, specs: Sequence[TensorSpec]) -> tuple[str, int]:
    names = list(dict.fromkeys(name for spec in specs for name in spec.dim_names if name))
    name, _, size = text.rpartition("=")
    if not re.fullmatch("[0-9]{1,18}", size) or not name:
        raise invalid(f"--dim takes a name and a size such as batch=8, not {text!r}")
    if name not in names:
        raise invalid(f"no input has a dimension named {name!r}; the named ones are {listed(names)}")
    return name, int(size)
