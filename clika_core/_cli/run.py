"""`clika run`."""

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from clika_core._cli.console import duration, print_json, print_table, say, working
from clika_core._cli.inputs import InputOptions
from clika_core._cli.options import AsJson, Compiled, Model, RuntimeOptions
from clika_core._cli.tensor_files import check_output_file, write_tensors
from clika_core._cli.values import is_float, summary_of, to_python, type_of

_SHOWN = 10


def run(
    source: Model,
    inputs: InputOptions,
    runtime: RuntimeOptions,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the outputs as .npz, .npy or .pb.")
    ] = None,
    fetch: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Give this value, even an intermediate one. Repeatable.")
    ] = None,
    compiled: Compiled = False,
    as_json: AsJson = False,
) -> None:
    """Run a model once, and print or save its outputs.

    Example: `clika run resnet.onnx -i image=cat.npy -o logits.npy`
    """
    model, load = runtime.open(source, compiled)
    feeds = inputs.feeds(model)
    if output is not None:
        check_output_file(output, fetch or [spec.name for spec in model.outputs()])
    with load(outputs=fetch) as graph, working("Running"):
        start = time.perf_counter()
        results = dict(zip(graph.output_names, graph.run(feeds), strict=True))
        seconds, device = time.perf_counter() - start, str(graph.device)
    if output is not None:
        write_tensors(output, results)
    if as_json:
        described = {name: _facts(value, with_values=output is None) for name, value in results.items()}
        given = {name: _facts(value, with_values=False) for name, value in feeds.items()}
        print_json({"device": device, "seconds": seconds, "inputs": given, "outputs": described})
        return
    say(f"{'Inputs' if inputs.files else 'Random inputs'}: {summary_of(feeds)}")
    rows = [(name, type_of(value), *_range(value), _first(value)) for name, value in results.items()]
    print_table(["output", "type", ">min", ">max", "values"], rows)
    say(f"The first run took {duration(seconds)} on {device}." + (f" Saved {output}." if output else ""))


def _facts(value: Any, *, with_values: bool) -> dict[str, Any]:
    facts: dict[str, Any] = {"type": type_of(value)}
    if isinstance(value, np.ndarray):
        facts = {"dtype": type_of(value).partition("[")[0], "shape": value.shape}
    return facts | {"values": to_python(value)} if with_values else facts


def _range(value: Any) -> tuple[str, str]:
    if not isinstance(value, np.ndarray) or not value.size or value.dtype.kind in "Oc":
        return "", ""
    numbers = value.astype(np.float64) if is_float(value) else value
    return _first(numbers.min()), _first(numbers.max())


def _first(value: Any) -> str:
    """The start of a value, as text."""
    if isinstance(value, dict):
        items = [f"{key}: {_first(item)}" for key, item in list(value.items())[: _SHOWN + 1]]
    elif isinstance(value, list):
        return "" if not value else f"[{_first(value[0])}]{' ...' * (len(value) > 1)}"
    elif isinstance(value, np.ndarray):
        items = [_first(item) for item in value.flat[: _SHOWN + 1]]
    else:
        item = to_python(value)
        return f"{item:.6g}" if isinstance(item, float) else repr(item)
    return ", ".join(items[:_SHOWN]) + " ..." * (len(items) > _SHOWN)
