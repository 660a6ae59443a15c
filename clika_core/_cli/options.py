"""The arguments and options that several commands take."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import attrs
import typer

from clika_core._cli.console import working
from clika_core._errors import invalid
from clika_core._frontend.files.reading import is_pipe
from clika_core._loading import load, load_compiled
from clika_core._onnx_model import OnnxModel
from clika_core._runtime.model_graph import ModelGraph
from clika_core._types import PRECISIONS, CompileOptions

_runtime_option = functools.partial(typer.Option, rich_help_panel="Runtime")

Model = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://ORG/REPO/PATH.onnx.")]
ModelOrFolder = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX file or a language model's folder, on disk or at hf://ORG/REPO.")
]
Variant = Annotated[
    str | None, typer.Option("--file", metavar="NAME", help="Which of a folder's ONNX files, such as model_q4.onnx.")
]
Compiled = Annotated[
    bool,
    typer.Option("--compiled", help="MODEL is a file from `clika compile`. It holds machine code: trust it first."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in the place of text.")]
DeviceName = Annotated[str, _runtime_option("--device", "-d", help="Where to run: cpu, cuda, opencl:0, auto...")]
Threads = Annotated[int | None, _runtime_option(min=1, help="CPU threads for one run. By default, all it may use.")]
Precision = Annotated[str, _runtime_option(help=f"{', '.join(PRECISIONS[1:])} allow faster matrix units.")]
Optimized = Annotated[bool, _runtime_option("--optimize/--no-optimize", help="Apply the graph transforms.")]
Tolerance = Annotated[
    float | None,
    typer.Option(min=0, help="The largest relative error that counts as equal. By default 0.001, more for 16 bits."),
]


class OpenModel(NamedTuple):
    model: OnnxModel
    #: Gives the finalized graph. It takes further compile options.
    load: Callable[..., ModelGraph]


@attrs.frozen
class RuntimeOptions:
    """Where and how a model runs."""

    device: DeviceName = "cpu"
    threads: Threads = None
    precision: Precision = "exact"
    optimize: Optimized = True
    jit: Annotated[bool, _runtime_option(help="Generate machine code. Without it, numpy kernels run.")] = True
    fallback: Annotated[bool, _runtime_option(help="Run on the CPU what the device lacks.")] = True

    def open(self, source: str, compiled: bool = False) -> OpenModel:
        """Read a model, so that its inputs can be checked before the slow part."""
        if compiled:
            return self._open_compiled(source)
        model = OnnxModel.open(source)

        def load_file(**more: Any) -> ModelGraph:
            with working("Compiling"):
                return load(source, self.device, optimize=self.optimize, **self.compile_options(), **more)

        return OpenModel(model, functools.partial(self.load, model) if is_pipe(source) else load_file)

    def load(self, model: OnnxModel, **more: Any) -> ModelGraph:
        with working("Compiling"):
            graph = model.compile(CompileOptions(**self.compile_options(), **more)).to(self.device)
            if self.optimize:
                graph.optimize()
            return graph.finalize()

    def compile_options(self) -> dict[str, Any]:
        return {"threads": self.threads, "precision": self.precision, "jit": self.jit, "cpu_fallback": self.fallback}

    def _open_compiled(self, source: str) -> OpenModel:
        if self != RuntimeOptions(self.device, self.threads):
            raise invalid("a compiled file keeps the options that it was made with: give only --device and --threads")
        with working("Opening"):
            graph = load_compiled(source, self.device, threads=self.threads)
        model = OnnxModel.from_graph(graph)
        # Other outputs need another plan.
        return OpenModel(model, lambda **more: self.load(model, **more) if any(more.values()) else graph)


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
