"""`clika profile`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import attrs
import typer

from clika_core._cli.console import duration, print_json, print_table, say
from clika_core._cli.inputs import InputOptions
from clika_core._cli.options import AsJson, Compiled, Model, RuntimeOptions
from clika_core._cli.profile_page import render_page
from clika_core._cli.steps import TimedStep, sources_of, time_steps, total_seconds
from clika_core._cli.tensor_files import writing
from clika_core._cli.values import summary_of
from clika_core._types import ExecutionOptions


def profile(
    source: Model,
    inputs: InputOptions,
    runtime: RuntimeOptions,
    runs: Annotated[int, typer.Option(min=1, help="Each step's time is the median of this many runs.")] = 10,
    top: Annotated[int, typer.Option(min=0, help="List this many of the slowest steps; 0 lists all, in order.")] = 20,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with the steps and the fused graph.")
    ] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a trace for Chrome or Perfetto.")] = None,
    compiled: Compiled = False,
    as_json: AsJson = False,
) -> None:
    """Show where a run's time goes: each step's time, speed, kernel and the model's nodes that it computes.

    Example: `clika profile model.onnx --html profile.html`
    """
    model, load = runtime.open(source, compiled)
    feeds = inputs.feeds(model)
    with load() as graph:
        steps, device = time_steps(graph, feeds, runs), str(graph.device)
        summary = f"{len(steps)} steps take {duration(total_seconds(steps))} on {device}. Inputs: {summary_of(feeds)}"
        if trace is not None:
            graph.run(feeds, options=ExecutionOptions(trace=trace))
        if html is not None:
            with writing(html) as file:
                file.write(render_page(source, summary, steps, sources_of(steps, graph.model.graph)).encode())
    if as_json:
        rows = [
            attrs.asdict(step) | {"gflop_per_second": step.gflop_per_second, "gbyte_per_second": step.gbyte_per_second}
            for step in steps
        ]
        print_json({"device": device, "runs": runs, "seconds": total_seconds(steps), "steps": rows})
        return
    _print_steps(sorted(steps, key=lambda step: -step.seconds)[:top] if top else steps, total_seconds(steps))
    say()
    _print_kernels(steps)
    say()
    say(summary)
    for path in filter(None, (html, trace)):
        say(f"Saved {path}.")


def _print_steps(steps: list[TimedStep], total: float) -> None:
    rows = [
        (
            step.number,
            duration(step.seconds),
            f"{step.seconds / (total or 1):.1%}",
            *("" if rate is None else f"{rate:.1f}" for rate in (step.gflop_per_second, step.gbyte_per_second)),
            step.kernel + (f" (nested, {step.calls} calls)" if step.nested else ""),
            ", ".join(step.nodes[:2]) + (f" and {len(step.nodes) - 2} more" if step.nodes[2:] else ""),
        )
        for step in steps
    ]
    print_table([">step", ">time", ">share", ">GFLOP/s", ">GB/s", "kernel", "nodes"], rows)


def _print_kernels(steps: list[TimedStep]) -> None:
    outer, total = [step for step in steps if not step.nested], total_seconds(steps) or 1
    counts = Counter(step.kernel for step in outer)
    seconds = dict.fromkeys(counts, 0.0)
    for step in outer:
        seconds[step.kernel] += step.seconds
    slowest = sorted(seconds.items(), key=lambda pair: -pair[1])
    rows = [(kernel, counts[kernel], duration(taken), f"{taken / total:.1%}") for kernel, taken in slowest]
    print_table(["kernel", ">steps", ">time", ">share"], rows)
