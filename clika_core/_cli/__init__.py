"""The `clika` command. Each subcommand has a file of its own, and imports what is heavy only when it runs."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from clika_core import __version__
from clika_core._cli.bench import bench
from clika_core._cli.cache import cache
from clika_core._cli.chat import chat
from clika_core._cli.compare import compare
from clika_core._cli.compile import compile
from clika_core._cli.conformance import conformance
from clika_core._cli.console import complain
from clika_core._cli.demo import demo
from clika_core._cli.devices import devices
from clika_core._cli.inspect import inspect
from clika_core._cli.optimize import optimize
from clika_core._cli.options import with_option_groups
from clika_core._cli.profile import profile
from clika_core._cli.quantize import quantize
from clika_core._cli.run import run
from clika_core._errors import ClikaError
from clika_core._system import system

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS = demo, run, chat, devices, inspect, bench, profile, optimize, quantize, compare, compile, cache, conformance
for command in _COMMANDS:
    app.command()(with_option_groups(command))


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Run, measure and rewrite ONNX models. Start with `clika demo`."""
    if version:
        print(f"clika {__version__}")
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. A refusal or a warning is one line on standard error."""
    if arguments is None:
        arguments = sys.argv[1:]
        system.use_utf8_in_pipes()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain("warning", str(message))
            return app(arguments or ["--help"], prog_name="clika", standalone_mode=False) or 0
    except typer.TyperException as error:
        complain("error", f"{error.format_message()} (see --help)")
        return error.exit_code
    except ClikaError as error:
        complain("error", error.message)
    except MemoryError as error:
        complain("error", f"out of memory: {error}")
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        complain("error", f"a fault in clika, which PYTHONDEVMODE=1 traces: {type(error).__name__}: {error}")
    return 1
