"""`clika profile`."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import attrs
import typer

from clika_core._cli.console import duration, print_json, print_table, say
from clika_core._cli.inputs import InputOptions
from clika_core._cli.options import AsJson, Compiled, Model, RuntimeOptions
from clika_core._cli.profile_page import render_page
from clika_core._cli.steps import SPEED_HEADINGS, TimedStep, combined, sources_of, time_steps, total_seconds
from clika_core._cli.tensor_files import writing
from clika_core._cli.values import summary_of
from clika_core._plugins.placement import Peaks
from clika_core._runtime.threads import available_cpus
from clika_core._types import CompileOptions, ExecutionOptions

_SPEED_COLUMNS = [f">{heading}" for heading in SPEED_HEADINGS]
_DERIVED = ("gflop_per_second", "gbyte_per_second", "share_of_peak", "share_of_bandwidth")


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
        options = attrs.evolve(CompileOptions(**runtime.compile_options()), threads=runtime.threads or available_cpus())
        if peaks := graph.device.measure_peaks(options):
            steps = [step.against(peaks) if step.device == device else step for step in steps]
        if trace is not None:
            graph.run(feeds, options=ExecutionOptions(trace=trace))
        if html is not None:
            with writing(html) as file:
                file.write(render_page(source, summary, steps, sources_of(steps, graph.model.graph)).encode())
    if as_json:
        rows = [attrs.asdict(step) | {name: getattr(step, name) for name in _DERIVED} for step in steps]
        rates = peaks and {"operations": dict(peaks.operations_per_second), "bytes": peaks.bytes_per_second}
        print_json({"device": device, "runs": runs, "seconds": total_seconds(steps), "peaks": rates, "steps": rows})
        return
    _print_steps(sorted(steps, key=lambda step: -step.seconds)[:top] if top else steps, total_seconds(steps))
    say()
    _print_kernels(steps)
    say()
    if peaks:
        say(_describe(peaks))
    say(summary)
    for path in filter(None, (html, trace)):
        say(f"Saved {path}.")


def _describe(peaks: Peaks) -> str:
    rates = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in peaks.operations_per_second.items())
    return f"Measured peaks in GFLOP/s: {rates}. Memory gives {peaks.bytes_per_second / 1e9:.0f} GB/s."


def _print_steps(steps: list[TimedStep], total: float) -> None:
    rows = [
        (
            step.number,
            duration(step.seconds),
            f"{step.seconds / (total or 1):.1%}",
            *step.speeds(),
            step.kernel + (f" (nested, {step.calls} calls)" if step.nested else ""),
            ", ".join(step.nodes[:2]) + (f" and {len(step.nodes) - 2} more" if step.nodes[2:] else ""),
        )
        for step in steps
    ]
    print_table([">step", ">time", ">share", *_SPEED_COLUMNS, "kernel", "nodes"], rows)


def _print_kernels(steps: list[TimedStep]) -> None:
    by_kernel, total = defaultdict(list), total_seconds(steps) or 1
    for step in steps:
        if not step.nested:
            by_kernel[step.kernel].append(step)
    wholes = sorted(map(combined, by_kernel.values()), key=lambda whole: -whole.seconds)
    rows = [
        (w.kernel, len(by_kernel[w.kernel]), duration(w.seconds), f"{w.seconds / total:.1%}", *w.speeds())
        for w in wholes
    ]
    print_table(["kernel", ">steps", ">time", ">share", *_SPEED_COLUMNS], rows)
