"""`clika cache`."""

import contextlib
import datetime
import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from clika_core._cache import cache_folder
from clika_core._cli.console import print_json, print_table, say, size
from clika_core._cli.options import AsJson
from clika_core._errors import ClikaError, Status
from clika_core._runtime.storage import shelf
from clika_core._runtime.storage.archive import Damaged


class Action(enum.StrEnum):
    show = enum.auto()
    clear = enum.auto()


def cache(
    action: Annotated[Action, typer.Argument(help="Clearing is safe while other processes run.")] = Action.show,
    as_json: AsJson = False,
) -> None:
    """Show or clear the disk cache of plans and compiled code."""
    if (root := cache_folder()) is None:
        raise ClikaError(Status.UNAVAILABLE, "there is no cache, because there is no home folder: set CLIKA_CACHE_DIR")
    section = root / shelf.SECTION
    models = [_facts(usage) for usage in reversed(shelf.usages(section))] if section.is_dir() else []
    kernels = [path for path in root.glob("*/*") if shelf.KEY.fullmatch(path.name) and path.is_file()]
    total = sum(model["bytes"] for model in models) + sum(map(_size_of, kernels))
    if action is Action.clear:
        for usage in shelf.usages(section) if models else ():
            shelf.remove(usage.folder)
        for path in kernels:
            path.unlink(missing_ok=True)
    if as_json:
        facts = {"folder": str(root), "bytes": total, "max_bytes": shelf.max_bytes(), "models": models}
        print_json(facts | {"cleared": action is Action.clear})
    elif action is Action.clear:
        say(f"Cleared {size(total)} from {root}.")
    else:
        say(f"{root} holds {size(total)}. Models may take {size(shelf.max_bytes())} ({shelf.SIZE_VARIABLE}).")
        if models:
            rows = [(model["source"], size(model["bytes"]), model["last_used"]) for model in models]
            print_table(["model", ">size", "last used"], rows)


def _facts(usage: shelf.Usage) -> dict[str, Any]:
    source = "(unfinished or damaged)"
    with contextlib.suppress(OSError, Damaged):
        source = shelf.read(usage.folder / shelf.BASE).section("facts").get("source", "(a copy of a compiled file)")
    last_used = datetime.datetime.fromtimestamp(usage.last_used).isoformat(" ", "minutes")
    return {"source": source, "bytes": usage.bytes, "last_used": last_used}


def _size_of(path: Path) -> int:
    with contextlib.suppress(OSError):  # Another process has evicted it.
        return path.stat().st_size
    return 0
