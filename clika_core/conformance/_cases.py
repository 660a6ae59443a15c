"""What a case is, and the settings that it runs under."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import onnx

from clika_core._errors import ClikaError, Status
from clika_core._frontend.model.onnx_model import OnnxModel
from clika_core._runtime.model_graph import ModelGraph
from clika_core._types import CompileOptions
from clika_core.conformance._comparison import Tolerance, compare, require

Model = onnx.ModelProto | Path


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@attrs.frozen(kw_only=True)
class Settings:
    """Where and how the cases run."""

    device: str = attrs.field(default="cpu", converter=str)
    cpu_fallback: bool = False
    jit: bool = True
    optimize: bool = True
    #: Seconds after which a case counts as crashed.
    timeout: float = 120
    #: Modules to import and register in the process that runs the cases, besides the installed plugins.
    plugins: tuple[str, ...] = attrs.field(default=(), converter=_names)

    def load(self, model: Model) -> ModelGraph:
        """Like `clika.load`, but a transform that fails is not forgiven."""
        graph = OnnxModel.open(model).compile(CompileOptions(cpu_fallback=self.cpu_fallback, jit=self.jit))
        graph.to(self.device)
        if self.optimize and (failures := graph.optimize().failures):
            raise ClikaError(Status.INTERNAL, f"transforms failed: {failures}")
        return graph.finalize()


@attrs.frozen
class Case:
    """`check` raises a Mismatch if the device is wrong. It is pickled, to run in another process."""

    name: str
    check: Callable[[Settings], None]
    #: The operator that the case is about, for the operator table.
    operator: str = ""


@attrs.frozen
class DataSet:
    inputs: Mapping[str, Any]
    outputs: Sequence[Any]


@attrs.frozen
class ExpectedOutputs:
    """The check that one graph gives each data set's outputs, and leaves its inputs alone."""

    model: Model
    data_sets: Sequence[DataSet]
    tolerance: Tolerance

    def __call__(self, settings: Settings) -> None:
        with settings.load(self.model) as graph:
            # The second round finds the kernels that spoil their weights or scratch memory, and stale caches.
            for remark in ("", " in a second run"):
                for number, data in enumerate(self.data_sets):
                    self._check(graph, data, (f" of data set {number}" if self.data_sets[1:] else "") + remark)

    def _check(self, graph: ModelGraph, data: DataSet, where: str) -> None:
        inputs = copy.deepcopy(dict(data.inputs))
        outputs = graph.run(inputs)
        require(len(outputs) == len(data.outputs), f"expected {len(data.outputs)} outputs, found {len(outputs)}")
        for name, found, expected in zip(graph.output_names, outputs, data.outputs, strict=True):
            compare(f"output {name!r}{where}", found, expected, self.tolerance)
        for name, original in data.inputs.items():
            compare(f"input {name!r}{where}, which must not change", inputs[name], original)
