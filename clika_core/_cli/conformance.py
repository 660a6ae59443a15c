"""`clika conformance`: run the conformance kit on a device."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from clika_core._cli.console import say
from clika_core._errors import invalid
from clika_core._frontend.files.sources import file_error

MAX_SURPRISES_SHOWN = 40


def conformance(
    folders: Annotated[
        list[Path] | None, Argument(help="Cases in ONNX's test layout, to run in place of the built-in suites.")
    ] = None,
    device: Annotated[str, Option("--device", "-d", help="The device to test.")] = "cpu",
    suite: Annotated[
        list[str] | None, Option(help="contract, field, stress, node or constant. Repeat it for several.")
    ] = None,
    only: Annotated[
        list[str] | None, Option("--only", "-k", help="Run the cases whose names contain this; * and ? are wildcards.")
    ] = None,
    fallback: Annotated[bool, Option(help="Let the CPU run what the device lacks.")] = False,
    jit: Annotated[bool, Option(help="Use the CPU's JIT compiler.")] = True,
    optimize: Annotated[bool, Option(help="Apply the graph transforms.")] = True,
    timeout: Annotated[float, Option(min=0.001, help="Seconds after which a case counts as crashed.")] = 120,
    plugin: Annotated[
        list[str] | None, Option(help="A module with hooks, to register besides those installed.")
    ] = None,
    known_gaps: Annotated[Path | None, Option(help="A list of known gaps, in place of the backend's own.")] = None,
    json: Annotated[Path | None, Option(help="Write every result to this file as JSON.")] = None,
    junit: Annotated[Path | None, Option(help="Write every result to this file as JUnit XML.")] = None,
    table: Annotated[Path | None, Option(help="Write the operator table to this file as Markdown.")] = None,
    write_gaps: Annotated[Path | None, Option(help="Write a draft list of known gaps to this file.")] = None,
) -> None:
    """Check a device against ONNX's cases and ModelGraph's contract. Fails on any result but the known gaps."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from clika_core import conformance as kit

    writers = [
        (json, kit.Report.to_json),
        (junit, kit.Report.to_junit),
        (table, kit.Report.to_operator_table),
        (write_gaps, kit.Report.to_known_gaps),
    ]
    for path, _ in writers:
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise invalid(f"cannot write {path}: expected a file in an existing folder")
    settings = kit.Settings(
        device=device, cpu_fallback=fallback, jit=jit, optimize=optimize, timeout=timeout, plugins=plugin or ()
    )
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("collecting cases", total=None)
        report = kit.run(
            settings,
            suites=suite,
            folders=folders or (),
            only=only or (),
            known_gaps=known_gaps,
            progress=lambda result, total: bar.update(task, description=result.suite, total=total, advance=1),
        )
    surprises = report.surprises
    for result in surprises[:MAX_SURPRISES_SHOWN]:
        say(f"{result.name}: {result.surprise}")
    if surprises[MAX_SURPRISES_SHOWN:]:
        say(f"... and {len(surprises) - MAX_SURPRISES_SHOWN} more, which --json lists")
    known = sum(1 for result in report.results if result.gap and not result.surprise)
    print(f"{report}\nknown gaps: {known}, surprises: {len(surprises)}")
    for path, render in writers:
        try:
            if path is not None:
                path.write_text(render(report), encoding="utf-8", errors="replace")
        except OSError as error:
            raise file_error(f"cannot write {path}", error) from error
    if surprises:
        raise typer.Exit(1)
