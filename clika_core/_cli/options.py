"""The arguments and options that several commands take."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import attrs
import typer

from clika_core._cli.console import working
from clika_core._onnx_model import OnnxModel
from clika_core._runtime.model_graph import ModelGraph
from clika_core._types import PRECISIONS, CompileOptions

_runtime_option = functools.partial(typer.Option, rich_help_panel="Runtime")

Model = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://ORG/REPO/PATH.onnx.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in the place of text.")]
DeviceName = Annotated[str, _runtime_option("--device", "-d", help="Where to run: cpu, cuda, opencl:0, auto...")]
Threads = Annotated[int | None, _runtime_option(min=1, help="CPU threads for one run. By default, all it may use.")]
Precision = Annotated[str, _runtime_option(help=f"{', '.join(PRECISIONS[1:])} allow faster matrix units.")]
Optimized = Annotated[bool, _runtime_option("--optimize/--no-optimize", help="Apply the graph transforms.")]
Tolerance = Annotated[
    float | None,
    typer.Option(min=0, help="The largest relative error that counts as equal. By default 0.001, more for 16 bits."),
]


@attrs.frozen
class RuntimeOptions:
    """Where and how a model runs."""

    device: DeviceName = "cpu"
    threads: Threads = None
    precision: Precision = "exact"
    optimize: Optimized = True
    jit: Annotated[bool, _runtime_option(help="Generate machine code. Without it, numpy kernels run.")] = True
    fallback: Annotated[bool, _runtime_option(help="Run on the CPU what the device lacks.")] = True

    def load(self, model: OnnxModel, **more: Any) -> ModelGraph:
        options = CompileOptions(
            threads=self.threads, precision=self.precision, jit=self.jit, cpu_fallback=self.fallback, **more
        )
        with working("Compiling"):
            graph = model.compile(options).to(self.device)
            if self.optimize:
                graph.optimize()
            return graph.finalize()


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each parameter that is an attrs class as options, and gather them again."""
    own = inspect.signature(command, eval_str=True).parameters
    groups = {name: parameter.annotation for name, parameter in own.items() if attrs.has(parameter.annotation)}
    parameters = [parameter for name, parameter in own.items() if name not in groups]
    parameters += [field for group in groups.values() for field in inspect.signature(group).parameters.values()]

    def gathering(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field: given.pop(field) for field in attrs.fields_dict(group)})
        command(**given)

    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters])
    vars(gathering)["__signature__"] = signature
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    gathering.__name__, gathering.__doc__ = command.__name__, command.__doc__
    return gathering
