"""`clika quantize`."""

import functools
import importlib.metadata
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import attrs
import numpy as np
import typer

from clika_core._cli.console import complain, duration, print_json, print_table, say, size, track, working
from clika_core._cli.inputs import InputOptions
from clika_core._cli.options import AsJson, Model, RuntimeOptions
from clika_core._cli.timing import latencies
from clika_core._cli.values import error_of, summary_of
from clika_core._errors import ClikaError, Status, invalid
from clika_core._frontend.files.traversal import tensors_of
from clika_core._onnx_model import OnnxModel
from clika_core._types import TensorSpec

Feeds = dict[str, Any]

_RANDOM_SAMPLES = 8
_LARGEST_BATCH = 8
_SUFFIXES = (".npy", ".npz", ".pb")


def quantize(
    source: Model,
    target: Annotated[Path, typer.Argument(metavar="OUT", help="Where to save the quantized model.")],
    inputs: InputOptions,
    runtime: RuntimeOptions,
    sample_files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[SAMPLES]...", help="Files with the inputs of one run each, or folders of such files."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, max=86_400, help="How long to time each model.")] = 1.0,
    as_json: AsJson = False,
) -> None:
    """Quantize a model to int8, as standard QDQ ONNX, and report its size, speed and output error.

    The activations' ranges come from the samples, so these should be real inputs.

    Example: `clika quantize resnet.onnx resnet-int8.onnx samples/`
    """
    model = OnnxModel.open(source)
    samples = _samples(model, sample_files or (), inputs)
    quantized = _quantizer()(model, track(samples, "Calibrating"))
    with runtime.load(model) as before, runtime.load(quantized) as after:
        errors = dict.fromkeys(before.output_names, 0.0)
        for feeds in track(samples, "Checking the outputs"):
            for name, found, expected in zip(before.output_names, after.run(feeds), before.run(feeds), strict=True):
                errors[name] = max(errors[name], error_of(found, expected))
        graphs = {"original": before, "int8": after}
        times = latencies({name: functools.partial(graph.run, samples[0]) for name, graph in graphs.items()}, seconds)
        sizes = {name: sum(tensor.nbytes for tensor in tensors_of(graph.model)) for name, graph in graphs.items()}
    with working("Saving"):
        quantized.save(target)
    facts = {name: {"parameter_bytes": sizes[name], "seconds": statistics.median(times[name])} for name in graphs}
    if as_json:
        print_json({"runs": len(samples), **facts, "errors": errors})
        return
    rows = [(name, size(row["parameter_bytes"]), duration(row["seconds"])) for name, row in facts.items()]
    print_table(["model", ">weights", ">latency"], rows)
    say(f"Timed on {summary_of(samples[0])}")
    say()
    print_table(["output", ">largest relative error"], [(name, f"{error:.2g}") for name, error in errors.items()])
    say(f"Saved {target}, calibrated in {len(samples)} run{'s' * (len(samples) > 1)}.")


def _samples(model: OnnxModel, paths: Sequence[Path], inputs: InputOptions) -> list[Feeds]:
    files = [file for path in paths for file in _files_in(path)]
    samples = [attrs.evolve(inputs, files=[str(file)]).feeds(model) for file in files]
    if inputs.files:
        samples.append(inputs.feeds(model))
    if not samples:
        complain("warning", "no samples were given: random ones show the size and speed, but cost accuracy")
        samples = [attrs.evolve(inputs, seed=inputs.seed + i).feeds(model) for i in range(_RANDOM_SAMPLES)]
    return [batch for feeds in samples for batch in _batches(feeds, model.inputs())]


def _batches(feeds: Feeds, specs: Sequence[TensorSpec]) -> list[Feeds]:
    """Cut a stack of samples into the model's own batch size, or into batches whose activations fit in memory."""
    first_axes = set()
    for spec in specs:
        shape = np.shape(feeds[spec.name])
        if len(shape) < 2 or len(shape) != len(spec.dims or ()) or not spec.dims or 0 in (shape[0], spec.dims[0]):
            return [feeds]
        first_axes.add((spec.dims[0], shape[0]))
    if len(first_axes) != 1 or len(feeds) != len(specs):
        return [feeds]
    ((wanted, count),) = first_axes
    step = _LARGEST_BATCH if wanted == TensorSpec.DYNAMIC_DIM else wanted
    return [{name: tensor[start : start + step] for name, tensor in feeds.items()} for start in range(0, count, step)]


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (files := sorted(file for file in path.glob("*") if file.suffix.lower() in _SUFFIXES)):
        raise invalid(f"the folder {path} holds no {', '.join(_SUFFIXES)} file")
    return files


def _quantizer() -> Callable[..., OnnxModel]:
    """By entry point, since the core imports no plugin."""
    for entry in importlib.metadata.entry_points(group="clika.quantizers", name="int8"):
        return entry.load()
    raise ClikaError(Status.NOT_FOUND, "the entry point group clika.quantizers has no 'int8': reinstall clika")
