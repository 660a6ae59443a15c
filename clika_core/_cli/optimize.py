"""`clika optimize`."""

from pathlib import Path
from typing import Annotated, Any

import attrs
import typer

from clika_core._cli.console import print_json, say, working
from clika_core._cli.inputs import InputOptions
from clika_core._cli.options import AsJson, Model, Tolerance
from clika_core._cli.values import allowed_error, error_of, seeded
from clika_core._errors import ClikaError, Status
from clika_core._onnx_model import OnnxModel
from clika_core._optimizer.options import OptimizeOptions
from clika_core._optimizer.report import OptimizeReport
from clika_core._types import CompileOptions


def optimize(
    source: Model,
    target: Annotated[Path, typer.Argument(metavar="OUT", help="Where to save the result; MODEL itself will do.")],
    inputs: InputOptions,
    stop_after: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Keep the first N changes only, to find a bad one.")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Leave out a transform. Repeatable.")] = None,
    specialize: Annotated[bool, typer.Option("--specialize", help="Fix the shapes to those of the inputs.")] = False,
    check: Annotated[bool, typer.Option(help="Save only if the outputs are the same before and after.")] = True,
    tolerance: Tolerance = None,
    as_json: AsJson = False,
) -> None:
    """Simplify a model into standard ONNX that any runtime reads, and check that its outputs stay the same.

    Example: `clika optimize model.onnx smaller.onnx`
    """
    model = OnnxModel.open(source)
    feeds = inputs.feeds(model) if check or specialize else {}
    with working("Optimizing"), model.compile(CompileOptions(sample_inputs=feeds if specialize else None)) as graph:
        report = graph.optimize(OptimizeOptions(skip=skip or (), specialize=specialize, stop_after=stop_after))
        optimized = OnnxModel.from_graph(graph)
    errors, changed = _differences(model, optimized, feeds, tolerance) if check else ({}, [])
    if not changed:
        with working("Saving"):
            optimized.save(target)
    if as_json:
        failures = {name: f"{type(error).__name__}: {error}" for name, error in report.failures.items()}
        print_json(attrs.asdict(report) | {"failures": failures, "errors": errors, "saved": not changed})
    else:
        _print(report, errors, stopped=stop_after is not None)
    if changed:
        raise ClikaError(
            Status.INTERNAL,
            f"output {changed[0]!r} changed by {errors[changed[0]]:.2g}, so nothing was saved; find the transform "
            f"with --stop-after 1 to {len(report.applied)}, and leave it out with --skip",
        )
    if not as_json:
        say(f"Saved {target}.")


def _differences(
    before: OnnxModel, after: OnnxModel, feeds: dict[str, Any], tolerance: float | None
) -> tuple[dict[str, float], list[str]]:
    """The error of each output, and the names of those where it is too large."""
    try:
        with working("Checking the outputs"):
            expected = _outputs(before, feeds)
    except ClikaError as error:
        message = f"cannot check the outputs (--no-check saves without): {error.message}"
        raise ClikaError(error.code, message) from error
    with working("Checking the outputs"):
        errors = {name: error_of(found, expected[name]) for name, found in _outputs(after, feeds).items()}
    return errors, [name for name, error in errors.items() if error > allowed_error(expected[name], tolerance)]


def _outputs(model: OnnxModel, feeds: dict[str, Any]) -> dict[str, Any]:
    """From the numpy kernels, which run the nodes just as they are written."""
    with seeded(model).compile(CompileOptions(jit=False)).finalize() as graph:
        return dict(zip(graph.output_names, graph.run(feeds), strict=True))


def _print(report: OptimizeReport, errors: dict[str, float], *, stopped: bool) -> None:
    for line in str(report).splitlines():
        say(line)
    if stopped and report.applied:
        say(f"Change {len(report.applied)}, the last, was made by {report.applied[-1]}.")
    if errors:
        say(f"The largest relative error in an output is {max(errors.values()):.2g}.")
