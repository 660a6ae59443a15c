"""Printing. Facts go to standard output, all else to standard error, and names from a model stay text."""

from __future__ import annotations

import contextlib
import json
import math
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO, TypeVar

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from clika_core import _progress
from clika_core._printable import printable

_T = TypeVar("_T")
# So that a table in a file or a pipe keeps each row on one line.
_UNBOUNDED_WIDTH = 10_000
_TERMINAL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PATIENCE_SECONDS = 1


def say(text: object = "") -> None:
    print(_writable(text, sys.stdout))


def say_part(text: str) -> None:
    """Print a part of a model's own text at once. Tabs, line breaks and the joiners inside emoji stay as they are."""
    harmless = _TERMINAL_CODES.sub(lambda code: printable(code[0]), text)
    print(_encodable(harmless, sys.stdout), end="", flush=True)


def complain(kind: str, message: str) -> None:
    print(_writable(f"{kind}: {' '.join(message.split())}", sys.stderr), file=sys.stderr)


def print_json(facts: object) -> None:
    print(json.dumps(_strict(facts), indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose title starts with ">" is aligned to the right. Without any titles there is no header."""
    headers = (
        Column(title.removeprefix(">"), justify="right" if title.startswith(">") else "left", overflow="fold")
        for title in columns
    )
    table = Table(*headers, box=None, pad_edge=False, show_header=any(columns))
    for row in rows:
        table.add_row(*(Text(_writable(cell, sys.stdout)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNBOUNDED_WIDTH)
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        print(line.rstrip())


@contextlib.contextmanager
def working(description: str) -> Iterator[None]:
    """On a terminal, once a second has passed: a spinner, the stage that a load has reached, and the time so far."""
    from rich.live import Live
    from rich.spinner import Spinner

    start, stages, spinner = time.monotonic(), [""], Spinner("dots")

    def line() -> Spinner | Text:
        seconds = time.monotonic() - start
        spinner.text = Text(_writable(f"{description}{stages[-1]} ({seconds:.0f} s)", sys.stderr))
        return spinner if seconds >= _PATIENCE_SECONDS else Text()

    live = Live(console=Console(stderr=True), get_renderable=line, transient=True, redirect_stdout=False)
    listening = _progress.reported_to(lambda stage: stages.append(f": {stage}"))
    with live if live.console.is_terminal else contextlib.nullcontext(), listening:
        yield


def track(items: Sequence[_T], description: str) -> Iterable[_T]:
    """Show a progress bar on a terminal. It is drawn between items only, so that it disturbs no timing."""
    from rich import progress

    console = Console(stderr=True)
    return progress.track(
        items, description, auto_refresh=False, console=console, transient=True, disable=not console.is_terminal
    )


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"


def size(count: float) -> str:
    scale, unit = next(pair for pair in [(1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")] if max(count, 1) >= pair[0])
    return f"{count / scale:.{0 if scale == 1 else 1}f} {unit}"


def _writable(text: object, stream: TextIO) -> str:
    return _encodable(printable(text), stream)


def _encodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _strict(facts: Any) -> Any:
    """JSON has no NaN and no infinity, so they become strings."""
    if isinstance(facts, dict):
        return {key: _strict(value) for key, value in facts.items()}
    if isinstance(facts, list | tuple):
        return [_strict(item) for item in facts]
    is_exotic = isinstance(facts, complex) or (isinstance(facts, float) and not math.isfinite(facts))
    return str(facts) if is_exotic else facts
