"""`clika bench`."""

import enum
import functools
import importlib
import os
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import typer

from clika_core._cli.console import duration, print_json, print_table, say, working
from clika_core._cli.inputs import InputOptions
from clika_core._cli.options import AsJson, Model, RuntimeOptions
from clika_core._cli.timing import latencies
from clika_core._cli.values import error_of, random_nodes, summary_of
from clika_core._errors import ClikaError, Status
from clika_core._frontend.files import hub
from clika_core._frontend.model.onnx_model import OnnxModel
from clika_core._runtime.threads import available_cpus

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


class Rival(enum.StrEnum):
    onnxruntime = enum.auto()


def bench(
    source: Model,
    inputs: InputOptions,
    runtime: RuntimeOptions,
    seconds: Annotated[float, typer.Option(min=0, max=86_400, help="How long to time each runtime.")] = 3.0,
    against: Annotated[Rival | None, typer.Option(help="Also time this, on the CPU with as many threads.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model's latency.

    Example: `clika bench bert.onnx --dim sequence_length=128 --against onnxruntime`
    """
    model = OnnxModel.open(source)
    feeds, threads = inputs.feeds(model), runtime.threads or available_cpus()
    with runtime.load(model) as graph:
        facts: dict[str, Any] = {"device": str(graph.device), "threads": threads}
        runners: dict[str, Callable[[], list[Any]]] = {"clika": functools.partial(graph.run, feeds)}
        ours = runners["clika"]()
        if against:
            runners[against] = _onnxruntime(source, feeds, threads)
            facts["error"] = None if random_nodes(graph.model.graph) else max(map(error_of, ours, runners[against]()))
        facts["runtimes"] = {name: _statistics(times) for name, times in latencies(runners, seconds).items()}
    if against:
        facts["speedup"] = facts["runtimes"][against]["p50"] / facts["runtimes"]["clika"]["p50"]
    if as_json:
        print_json(facts)
        return
    say(f"On {facts['device']} with {threads} thread{'s' * (threads > 1)}. Inputs: {summary_of(feeds)}")
    columns = [*_PERCENTILES, "mean"]
    rows = [(name, row["runs"], *(duration(row[key]) for key in columns)) for name, row in facts["runtimes"].items()]
    print_table(["runtime", ">runs", *(f">{key}" for key in columns)], rows)
    if against:
        outputs = "are random" if facts["error"] is None else f"differ by {facts['error']:.2g}"
        say(f"clika runs at {facts['speedup']:.2f}x the speed of {against}. The outputs {outputs}.")


def _statistics(times: list[float]) -> dict[str, float]:
    percentiles = {name: float(np.percentile(times, rank)) for name, rank in _PERCENTILES.items()}
    return {"runs": len(times), **percentiles, "mean": float(np.mean(times))}


def _onnxruntime(source: str, feeds: dict[str, Any], threads: int) -> Callable[[], list[Any]]:
    """The only place where clika loads ONNX Runtime, and only to time it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        ort = importlib.import_module("onnxruntime")
    except ImportError as error:
        raise ClikaError(Status.UNAVAILABLE, f"--against needs `pip install onnxruntime`: {error}") from error
    path = hub.HubFile.parse(source).fetch() if source.startswith(hub.SCHEME) else os.path.expanduser(source)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # It takes any strides, but only the machine's byte order.
    native = {n: x.astype(x.dtype.newbyteorder("=")) if isinstance(x, np.ndarray) else x for n, x in feeds.items()}
    try:
        with working("Loading ONNX Runtime"):
            # Its fallback would print an error, with the model's names unescaped.
            session = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"], enable_fallback=0)
            session.run(None, native)
    except Exception as error:  # Its errors have no base class of their own.
        raise ClikaError(Status.UNAVAILABLE, f"ONNX Runtime cannot run this model: {error}") from error
    return functools.partial(session.run, None, native)
