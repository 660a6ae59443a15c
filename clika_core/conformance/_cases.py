"""What a case is, and the settings that it runs under."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
import onnx

from clika_core._errors import ClikaError, Status
from clika_core._onnx_model import OnnxModel
from clika_core._runtime.model_graph import ModelGraph
from clika_core._types import CompileOptions

Model = onnx.ModelProto | Path
#: Goes up with each release that adds cases. A list of known gaps says which edition it was written for.
EDITION = 2


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@attrs.frozen(kw_only=True)
class Settings:
    """Where and how the cases run. Settings are immutable, and are pickled for the process that runs the cases."""

    #: A name such as "cpu" or "opencl:0", or a Device, of which the name is kept.
    device: str = attrs.field(default="cpu", converter=str)
    #: Whether the CPU may run what the device lacks. The CPU's known gaps then apply in place of the device's.
    cpu_fallback: bool = False
    #: Whether the CPU generates code. If not, it runs numpy kernels.
    jit: bool = True
    #: Whether the installed transforms are applied.
    optimize: bool = True
    #: Seconds after which a case counts as crashed.
    timeout: float = 120
    #: Modules to import and register in the process that runs the cases, besides the installed plugins.
    plugins: tuple[str, ...] = attrs.field(default=(), converter=_names)

    def load(self, model: Model) -> ModelGraph:
        """A finalized graph of `model`, as `clika.load` gives, except that a failed transform is an INTERNAL error."""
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
    #: The edition of the kit that added the case.
    edition: int = 1
