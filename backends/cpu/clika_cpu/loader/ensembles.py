"""Tree ensembles whose scores come from generated code, and whose labels and post-transforms from numpy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from clika_core.backend import LoadContext, Node, ProgramImage, StepTime
from clika_cpu.kernels.ml.scores import TRANSFORMS
from clika_cpu.kernels.ml.trees import Finisher
from clika_cpu.loader.program import NativeProgram


def stored(finish: Finisher) -> dict[str, Any]:
    """A finisher in the terms that an image may hold."""
    (transform,) = (name for name, function in TRANSFORMS.items() if function is finish.transform)
    labels = None if finish.labels is None else finish.labels.tolist()
    return attrs.asdict(finish) | {"base": np.array(finish.base), "transform": transform, "labels": labels}


def _restored(fields: Mapping[str, Any]) -> Finisher:
    labels = fields["labels"]
    if labels is not None:
        labels = np.array(labels, object if isinstance(labels[0], str) else np.int64)
    return Finisher(**{**fields, "transform": TRANSFORMS[fields["transform"]], "labels": labels})


class Ensembles:
    """Each ensemble is one step. Tensors are numbered: first the partition's inputs, then each ensemble's outputs."""

    def __init__(self, image: ProgramImage, context: LoadContext) -> None:
        self._steps, self._outputs = image.steps, image.contents["outputs"]
        self._ensembles = [
            (part["input"], NativeProgram(ProgramImage(part["scores"], [step]), context), _restored(part["finisher"]))
            for part, step in zip(image.contents["ensembles"], image.steps, strict=True)
        ]

    def steps(self) -> Sequence[tuple[str, Sequence[Node]]]:
        return self._steps

    def __call__(self, inputs: Sequence[Any], sizes: Mapping[str, int], times: list[StepTime] | None) -> list[Any]:
        tensors = list(inputs)
        for position, program, finish in self._ensembles:
            x = tensors[position]
            with np.errstate(all="ignore"):
                tensors += finish(program([x], sizes, times)[0], x.dtype)
        return [tensors[position] for position in self._outputs]
