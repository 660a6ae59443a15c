"""`clika bench`."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import typer

from clika_core._cli import decoders
from clika_core._cli.console import duration, print_json, print_table, say
from clika_core._cli.inputs import InputOptions
from clika_core._cli.options import AsJson, Compiled, ModelOrFolder, RuntimeOptions, Variant
from clika_core._cli.peer import Peer, run_on_peer
from clika_core._cli.timing import latencies
from clika_core._cli.values import error_of, random_nodes, summary_of
from clika_core._errors import invalid
from clika_core._runtime.threads import available_cpus

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def bench(
    source: ModelOrFolder,
    inputs: InputOptions,
    runtime: RuntimeOptions,
    seconds: Annotated[float, typer.Option(min=0, max=86_400, help="How long to time each runtime.")] = 3.0,
    against: Annotated[Peer | None, typer.Option(help="Also time this, on the CPU with as many threads.")] = None,
    file: Variant = None,
    compiled: Compiled = False,
    as_json: AsJson = False,
) -> None:
    """Measure a model's latency, or a language model's tokens a second.

    Example: `clika bench bert.onnx --dim sequence_length=128 --against onnxruntime`
    """
    if compiled and against:
        raise invalid("ONNX Runtime cannot read a compiled file: give --against the ONNX file")
    path, threads = decoders.model_file(source, file), runtime.threads or available_cpus()
    model, load = runtime.open(path, compiled)
    wants_one_run = compiled or against or inputs.files or inputs.shapes or inputs.sizes
    if not wants_one_run and decoders.is_decoder(source, path, model):
        _bench_generation(path, runtime, seconds, inputs.seed, as_json)
        return
    feeds = inputs.feeds(model)
    with load() as graph:
        facts: dict[str, Any] = {"device": str(graph.device), "threads": threads}
        runners: dict[str, Callable[[], list[Any]]] = {"clika": functools.partial(graph.run, feeds)}
        ours = runners["clika"]()
        if against:
            theirs, runners[against] = run_on_peer(path, feeds, threads)
            facts["error"] = None if random_nodes(graph.model.graph) else max(map(error_of, ours, theirs))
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


def _bench_generation(path: str, runtime: RuntimeOptions, seconds: float, seed: int, as_json: bool) -> None:
    threads = runtime.threads or available_cpus()
    with decoders.open_language_model(path, None, runtime, tokenizer=False) as model:
        length, prompts, tokens = decoders.time_generation(model, seconds, seed)
        facts: dict[str, Any] = {"device": str(model.graph.device), "threads": threads}
    prompt_rate, rate = length / float(np.median(prompts)), 1 / float(np.median(tokens))
    facts["runtimes"] = {"clika": _statistics(tokens)}
    facts["generation"] = {"prompt_tokens": length, "prompt_tokens_per_second": prompt_rate, "tokens_per_second": rate}
    if as_json:
        print_json(facts)
        return
    say(f"On {facts['device']} with {threads} thread{'s' * (threads > 1)}. A decoder, on random prompts.")
    parts = [(f"a prompt of {length} tokens", prompt_rate, prompts), ("each token after it", rate, tokens)]
    rows = [
        (name, f"{speed:,.1f}", len(times), *(duration(np.percentile(times, rank)) for rank in _PERCENTILES.values()))
        for name, speed, times in parts
    ]
    print_table(["step", ">tokens/s", ">runs", *(f">{key}" for key in _PERCENTILES)], rows)


def _statistics(times: list[float]) -> dict[str, float]:
    percentiles = {name: float(np.percentile(times, rank)) for name, rank in _PERCENTILES.items()}
    return {"runs": len(times), **percentiles, "mean": float(np.mean(times))}
