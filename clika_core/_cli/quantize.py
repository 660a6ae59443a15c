"""`clika quantize`."""

import enum
import functools
import importlib.metadata
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import attrs
import numpy as np
import typer

from clika_core._cli import decoders
from clika_core._cli.console import complain, duration, print_json, print_table, say, size, track, working
from clika_core._cli.inputs import InputOptions
from clika_core._cli.options import AsJson, ModelOrFolder, RuntimeOptions, Variant
from clika_core._cli.timing import latencies
from clika_core._cli.values import error_of, summary_of
from clika_core._errors import ClikaError, Status, invalid
from clika_core._frontend.files.traversal import tensors_of
from clika_core._onnx_model import OnnxModel
from clika_core._runtime.model_graph import ModelGraph
from clika_core._types import TensorSpec

Feeds = dict[str, Any]

_RANDOM_SAMPLES = 8
_LARGEST_BATCH = 8
_SUFFIXES = (".npy", ".npz", ".pb")


class Format(enum.StrEnum):
    INT8 = "int8"
    INT8_DYNAMIC = "int8-dynamic"
    INT4 = "int4"


def quantize(
    source: ModelOrFolder,
    target: Annotated[Path, typer.Argument(metavar="OUT", help="Where to save the quantized model or folder.")],
    inputs: InputOptions,
    runtime: RuntimeOptions,
    sample_files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[SAMPLES]...", help="Files with the inputs of one run each, or folders of such files."),
    ] = None,
    to: Annotated[Format | None, typer.Option(help="The format. By default int8, and int4 for a folder.")] = None,
    block_size: Annotated[int, typer.Option(help="How many 4-bit weights share a scale.")] = 32,
    file: Variant = None,
    seconds: Annotated[float, typer.Option(min=0, max=86_400, help="How long to time each model.")] = 1.0,
    as_json: AsJson = False,
) -> None:
    """Quantize a model to int8 or to 4 bits, as ONNX that ONNX Runtime loads too, and report its size, speed and error.

    With `--to int8` the activations' ranges come from the samples, so these should be real inputs. `--to int4` and
    `--to int8-dynamic` need none. A language model's folder gives a folder, with its tokenizer and configuration.

    Examples: `clika quantize resnet.onnx resnet-int8.onnx samples/`, `clika quantize smollm2/ smollm2-int4/ --to int4`
    """
    path = decoders.model_file(source, file)
    to = to or (Format.INT8 if path == source else Format.INT4)
    gives_a_folder = path != source and target.suffix != ".onnx"
    if gives_a_folder:
        decoders.check_target_folder(target)
    model = OnnxModel.open(path)
    has_inputs = sample_files or inputs.files or inputs.shapes or inputs.sizes
    reads_text = to is not Format.INT8 and not has_inputs and decoders.is_decoder(source, path, model)
    samples = [] if reads_text else _samples(model, sample_files or (), inputs, calibrates=to is Format.INT8)
    if to is Format.INT8:
        quantized = _quantizer()(model, track(samples, "Calibrating"))
    else:
        with working("Quantizing"):
            quantized = _quantizer()(model, to=to.value, block_size=block_size)
    models = {"original": model, to.value: quantized}
    with runtime.load(model) as before, runtime.load(quantized) as after:
        graphs = dict(zip(models, (before, after), strict=True))
        if reads_text:
            trial = _Trial(*decoders.prompt_runners(path, graphs, inputs.seed))
        else:
            trial = _Trial(summary_of(samples[0]), before.output_names, [_runners(graphs, feeds) for feeds in samples])
        errors, times = _errors(trial), latencies(trial.runs[0], seconds)
    sizes = {name: sum(tensor.nbytes for tensor in tensors_of(one._model)) for name, one in models.items()}
    with working("Saving"):
        if gives_a_folder:
            decoders.save_folder(path, quantized, target)
        else:
            quantized.save(target)
    facts = {name: {"parameter_bytes": sizes[name], "seconds": statistics.median(times[name])} for name in graphs}
    if as_json:
        print_json({"runs": len(trial.runs), **facts, "errors": errors})
        return
    rows = [(name, size(row["parameter_bytes"]), duration(row["seconds"])) for name, row in facts.items()]
    print_table(["model", ">weights", ">latency"], rows)
    say(f"Timed on {trial.inputs}")
    say()
    print_table(["output", ">largest relative error"], [(name, f"{error:.2g}") for name, error in errors.items()])
    runs = f"{len(trial.runs)} run{'s' * (len(trial.runs) > 1)}"
    say(f"Saved {target}, {'calibrated' if to is Format.INT8 else 'checked'} in {runs}.")


class _Trial(NamedTuple):
    """For each sample, a call of the original model and one of the quantized model."""

    inputs: str
    output_names: list[str]
    runs: list[dict[str, Callable[[], list[Any]]]]


def _runners(graphs: Mapping[str, ModelGraph], feeds: Feeds) -> dict[str, Callable[[], list[Any]]]:
    return {name: functools.partial(graph.run, feeds) for name, graph in graphs.items()}


def _errors(trial: _Trial) -> dict[str, float]:
    errors = dict.fromkeys(trial.output_names, 0.0)
    for runners in track(trial.runs, "Checking the outputs"):
        for name, expected, found in zip(trial.output_names, *(run() for run in runners.values()), strict=True):
            errors[name] = max(errors[name], error_of(found, expected))
    return errors


def _samples(model: OnnxModel, paths: Sequence[Path], inputs: InputOptions, *, calibrates: bool) -> list[Feeds]:
    files = [file for path in paths for file in _files_in(path)]
    samples = [attrs.evolve(inputs, files=[str(file)]).feeds(model) for file in files]
    if inputs.files:
        samples.append(inputs.feeds(model))
    if not samples:
        if calibrates:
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
