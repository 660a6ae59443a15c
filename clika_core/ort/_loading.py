"""From a file and a session's options to a finalized graph."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import clika_core as clika
from clika_core._errors import ClikaError
from clika_core._plugins.placement import Placement, Stream
from clika_core.ort import _keys
from clika_core.ort._errors import Fail, InvalidGraph, InvalidProtobuf, ModelLoadCanceled, translate
from clika_core.ort._options import GraphOptimizationLevel, SessionOptions

if TYPE_CHECKING:
    from clika_core._runtime.model_graph import ModelGraph


def load_graph(source: str | bytes, options: SessionOptions, placement: Placement) -> ModelGraph:
    """Without edits to the model this is `clika.load`, whose caches spare a warm start the import of onnx."""
    saved_path = os.fspath(options.optimized_model_filepath)
    _keys.check(options._entries, saved_path)
    _stop_if_cancelled(options)
    optimize = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
    settings = _compile_settings(options, placement)
    try:
        if options._edits or _keys.need_the_model(options._entries):
            graph = _load_edited(source, options, placement, optimize, settings)
        else:
            graph = clika.load(source, placement, optimize=optimize, **settings)
        if saved_path:
            from clika_core.ort._editing import save_optimized

            save_optimized(graph, saved_path, options._entries)
    except ClikaError as error:
        raise translate(error, InvalidProtobuf if error.message.startswith("cannot open") else InvalidGraph) from None
    _stop_if_cancelled(options)
    return graph


def _load_edited(
    source: str | bytes, options: SessionOptions, placement: Placement, optimize: bool, settings: dict[str, Any]
) -> ModelGraph:
    from clika_core.ort._editing import open_edited

    model = open_edited(source, options._edits, options._entries)
    graph = model.compile(clika.CompileOptions(**settings)).to(placement)
    if optimize:
        graph.optimize()
    return graph.finalize()


def _compile_settings(options: SessionOptions, placement: Placement) -> dict[str, Any]:
    cpu_fallback = options._entries.get(_keys.NO_CPU_FALLBACK) != "1"
    device = placement.device if isinstance(placement, Stream) else placement
    if device.backend == "cpu" and not cpu_fallback:
        raise Fail(f"the model would run on the CPU, which {_keys.NO_CPU_FALLBACK} forbids")
    threads = options.intra_op_num_threads
    return {"threads": threads if threads > 0 else None, "cpu_fallback": cpu_fallback}


def _stop_if_cancelled(options: SessionOptions) -> None:
    if options._is_load_cancelled:
        raise ModelLoadCanceled("loading was cancelled by set_load_cancellation_flag")
