"""What a run records when it is asked to: the profile, the trace and the ranges of activations."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import ml_dtypes
import numpy as np

from clika_core._errors import invalid
from clika_core._plugins.partitions import StepTime


@attrs.frozen
class StepProfile:
    """One step of a run. `nodes` and `operators` name the model's nodes that it computes."""

    kernel: str
    nodes: tuple[str, ...]
    operators: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int


def profile_of(times: Sequence[StepTime]) -> list[StepProfile]:
    steps = []
    for step in times:
        nodes = {node.name: node.op_type for node in step.nodes}
        steps.append(StepProfile(step.kernel, (*nodes,), (*nodes.values(),), step.seconds, step.flops, step.bytes))
    return steps


def trace_of(times: Sequence[StepTime]) -> dict[str, Any]:
    """In the trace event format, which Chrome and Perfetto open."""
    origin = min((step.start for step in times), default=0.0)
    events = [
        {
            "name": " + ".join(profile.nodes) or profile.kernel,
            "cat": profile.kernel,
            "ph": "X",
            "ts": (step.start - origin) * 1e6,
            "dur": step.seconds * 1e6,
            "pid": os.getpid(),
            "tid": threading.get_native_id(),
            "args": {"kernel": profile.kernel, "nodes": list(profile.nodes), "operators": list(profile.operators)},
        }
        for step, profile in zip(times, profile_of(times), strict=True)
    ]
    return {"traceEvents": sorted(events, key=lambda event: event["ts"]), "displayTimeUnit": "ms"}


def ranges_of(values: Mapping[str, Any]) -> dict[str, tuple[float, float]]:
    """The least and greatest element of each float tensor that has any besides NaN."""
    ranges = {}
    for name, value in values.items():
        if (
            isinstance(value, np.ndarray)
            and value.size
            and (value.dtype.kind == "f" or value.dtype == ml_dtypes.bfloat16)
        ):
            wide = value if value.dtype.kind == "f" else value.astype(np.float32)
            low, high = float(np.fmin.reduce(wide, None)), float(np.fmax.reduce(wide, None))
            if low <= high:
                ranges[name] = low, high
    return ranges


def write(record: object, where: bool | str | os.PathLike[str]) -> None:
    if not isinstance(where, bool):
        try:
            Path(where).write_text(json.dumps(record))
        except OSError as error:
            raise invalid(f"cannot write {os.fspath(where)}: {error.strerror}") from error
