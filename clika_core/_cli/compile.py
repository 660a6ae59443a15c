"""`clika compile`."""

from pathlib import Path
from typing import Annotated

import typer

from clika_core._cli.console import print_json, say, size, working
from clika_core._cli.inputs import InputOptions
from clika_core._cli.options import AsJson, Model, RuntimeOptions
from clika_core._errors import invalid
from clika_core._frontend.files.sources import as_path


def compile(
    source: Model,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The compiled file to write.")],
    inputs: InputOptions,
    runtime: RuntimeOptions,
    as_json: AsJson = False,
) -> None:
    """Save a model's plans, machine code and packed weights as one file, which starts at once.

    Some models are planned in full only by their first run. Give such a model inputs, or `--fill`, and it is run once
    before it is saved. Example: `clika compile model.onnx model.clika && clika run model.clika --compiled`
    """
    target = as_path(out)
    if target.exists() and as_path(source).exists() and target.samefile(as_path(source)):
        raise invalid(f"{out} is the model itself: name another file")
    opened = runtime.open(source)
    feeds = inputs.feeds(opened.model) if inputs != InputOptions() else None
    with opened.load() as graph, working("Saving"):
        if feeds is not None:
            graph.run(feeds)
        graph.save_compiled(target)
        device = str(graph.device)
    if as_json:
        print_json({"path": str(out), "device": device, "bytes": target.stat().st_size})
    else:
        say(f"Saved {out} ({size(target.stat().st_size)}) for {device}. Open it with --compiled or load_compiled.")
