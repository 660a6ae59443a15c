"""Lists the installed plugins. Asking `importlib.metadata` would be a third of a warm start, so its answer is kept."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterator

from clika_core._cache import DiskCache

GROUP = "clika"
_answers = DiskCache("plugins", max_bytes=1 << 20)


def entry_points() -> dict[str, str]:
    """By name, in order, the `module` or `module:attribute` that each refers to."""
    key = repr([*_declarations()])
    if "importlib.metadata" not in sys.modules and (known := _answers.get(key)) is not None:
        return dict(json.loads(known))
    import importlib.metadata

    entries = importlib.metadata.entry_points(group=GROUP)
    found = sorted((entry.name, f"{entry.module}:{entry.attr}" if entry.attr else entry.module) for entry in entries)
    if _answers.get(key) is None:
        _answers.put(key, json.dumps(found).encode())
    return dict(found)


def _declarations() -> Iterator[object]:
    """All that the answer depends on: the state of each distribution's list of entry points, and of each archive."""
    yield [type(finder).__name__ for finder in sys.meta_path if hasattr(finder, "find_distributions")]
    for place in (str(entry) or "." for entry in sys.path):
        names = sorted(os.listdir(place)) if os.path.isdir(place) and os.access(place, os.R_OK) else None
        described = [name for name in names or () if name.lower().endswith((".dist-info", "egg-info"))]
        for path in [place] if names is None else [os.path.join(place, name, "entry_points.txt") for name in described]:
            with contextlib.suppress(OSError):
                status = os.stat(path)
                yield path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
