"""A session's profile, in the form of ONNX Runtime's, which Chrome and Perfetto open."""

from __future__ import annotations

import datetime
import json
import os
import threading
import time
from pathlib import Path
from typing import Any

from clika_core.ort._errors import Fail

#: Later events are dropped, as in ONNX Runtime, so that a profile which nobody ends does not fill the memory.
_MAX_EVENTS = 1_000_000


class Profile:
    """Events in microseconds since it was made."""

    def __init__(self, prefix: str) -> None:
        self.start_time_ns = time.time_ns()
        self._origin = time.perf_counter()
        now = datetime.datetime.now()
        self._name = f"{prefix}_{now:%Y-%m-%d_%H-%M-%S}_{now.microsecond // 1000:03}.json"
        self._path = Path(self._name).absolute()  # The working directory may change before the end.
        self._events: list[dict[str, Any]] = []

    def now(self) -> float:
        return (time.perf_counter() - self._origin) * 1e6

    def add_span(self, name: str, start: float) -> None:
        """Something that the session has just finished."""
        self._add("Session", name, start, self.now() - start, {})

    def add_run(self, start: float, trace: dict[str, Any], provider: str) -> None:
        """A run that has just finished. A step that computes several nodes is named after all of them."""
        for step in trace["traceEvents"]:
            facts = {"op_name": "+".join(step["args"]["operators"]) or step["cat"], "provider": provider}
            self._add("Node", f"{step['name']}_kernel_time", start + step["ts"], step["dur"], step["args"] | facts)
        self.add_span("model_run", start)

    def write(self) -> str:
        try:
            self._path.write_text(json.dumps(self._events))
        except OSError as error:
            raise Fail(f"cannot write the profile {self._name}: {error.strerror}") from error
        return self._name

    def _add(self, category: str, name: str, start: float, duration: float, facts: dict[str, Any]) -> None:
        if len(self._events) < _MAX_EVENTS:
            where = {"pid": os.getpid(), "tid": threading.get_native_id()}
            when = {"ph": "X", "ts": round(start), "dur": round(duration)}
            self._events.append({"cat": category, "name": name, "args": facts} | where | when)
