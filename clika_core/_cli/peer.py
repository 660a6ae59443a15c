"""ONNX Runtime, for the commands that take `--against`.

clika never computes a result through another runtime. Here the user asks for a comparison with one, so this module
alone loads it, by name and only then: it is no dependency.
"""

import enum
import functools
import importlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from clika_core._cli.console import working
from clika_core._errors import ClikaError, Status
from clika_core._frontend.files.sources import find_model


class Peer(enum.StrEnum):
    onnxruntime = enum.auto()


def run_on_peer(
    source: str, feeds: Mapping[str, Any], threads: int, *, optimize: bool = True
) -> tuple[list[Any], Callable[[], list[Any]]]:
    """The outputs of a model on ONNX Runtime's CPU provider, and a function that runs it again."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        ort = importlib.import_module(Peer.onnxruntime.value)
    except ImportError as error:
        raise ClikaError(Status.UNAVAILABLE, f"--against needs `pip install onnxruntime`: {error}") from error
    path = find_model(source).path
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # It takes any strides, but only the machine's byte order.
    native = {n: x.astype(x.dtype.newbyteorder("=")) if isinstance(x, np.ndarray) else x for n, x in feeds.items()}
    try:
        with working("Loading ONNX Runtime"):
            # Its fallback would print an error, with the model's names unescaped.
            session = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"], enable_fallback=0)
            return session.run(None, native), functools.partial(session.run, None, native)
    except Exception as error:  # Its errors have no base class of their own.
        raise ClikaError(Status.UNAVAILABLE, f"ONNX Runtime cannot run this model: {error}") from error
