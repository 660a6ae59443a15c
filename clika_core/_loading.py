"""From a file to a serving graph in one call. A warm start imports neither ONNX nor the compiler."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from clika_core import _forking, _progress
from clika_core._errors import ClikaError, invalid
from clika_core._frontend.files.sources import ModelFile, as_path, file_error, find_model
from clika_core._ir.observation import observe
from clika_core._plugins.placement import Device, Placement
from clika_core._plugins.registry import installed
from clika_core._printable import printable
from clika_core._runtime.model_graph import ModelGraph
from clika_core._runtime.storage import fingerprints, shelf
from clika_core._runtime.storage.archive import Damaged, decoding
from clika_core._runtime.storage.plan_cache import CacheEntry, CacheLookup
from clika_core._runtime.storage.stored_graph import StoredGraph
from clika_core._runtime.threads import available_cpus
from clika_core._types import CompileOptions

if TYPE_CHECKING:
    from clika_core._frontend.files.reading import Source


@_forking.postponed()
def load(
    source: Source, device: Placement | str = "cpu", *, optimize: bool = True, **compile_options: Any
) -> ModelGraph:
    """Open, compile, optimize, place and finalize a model. The keywords are the fields of CompileOptions.

    `source` is a path, an `hf://ORG/REPO/PATH.onnx` address, bytes, or an onnx.ModelProto, which is never modified.
    A file that runs on the CPU is kept in the disk cache, and the next load maps it from there. Once this returns, the
    file may be changed or deleted. A compiled file is refused: see `load_compiled`.
    """
    known = attrs.fields_dict(CompileOptions)
    if unknown := [name for name in compile_options if name not in known]:
        raise invalid(f"load has no option {unknown[0]!r}; it takes device, optimize, {', '.join(known)}")
    options = CompileOptions(**compile_options)
    if (file := _regular_file(source)) is None or (lookup := _lookup(file, device, options, optimize)) is None:
        return _compiled(file or source, device, options, optimize)[0].finalize()
    if (warm := _from_cache(lookup.find(), device, options)) is not None:
        return warm
    graph, is_clean = _compiled(lookup.watched_file(), device, options, optimize)
    # From here on this process serves from the cache too. It then shares the weights, and needs the file no more.
    stored = _from_cache(graph._finalize_into(lookup), device, options) if is_clean else None
    if stored is None:
        return graph.finalize()
    graph.close()
    return stored


@_forking.postponed()
def load_compiled(
    path: str | os.PathLike[str], device: Placement | str = "cpu", *, threads: int | None = None
) -> ModelGraph:
    """Open a file that `ModelGraph.save_compiled` wrote, as a finalized graph with the options that it had.

    The file holds machine code, so opening it is like running a program: open only files that you trust. All of it is
    checked first, and one that is cut or damaged is INVALID_ARGUMENT. On another processor, device or release the
    graph is compiled from the ONNX inside, with one warning. Custom operators must be installed or registered before.
    """
    from clika_core._runtime import compiled
    from clika_core._runtime.storage import compiled_file

    file, (place, stream) = as_path(path), installed().resolve(device)
    CompileOptions(threads=threads)  # A bad argument must not be blamed on the file.
    try:
        stored = StoredGraph(compiled_file.open_checked(file))
        with decoding():
            options = CompileOptions(**stored.facts["options"], threads=threads)
            ranks, obstacle = dict(stored.facts["ranks"]), compiled.obstacle(stored.facts, installed(), place)
        if obstacle is None:
            return ModelGraph._from_stored(stored, stream or place, options, ranks)
        graph = ModelGraph._from_stored(stored, stream or place, options, ranks, with_plans=False)
    except Damaged as error:
        raise invalid(f"cannot open {file}: it is {error}") from error
    except OSError as error:
        raise file_error(f"cannot open {file}", error) from error
    warnings.warn(
        f"{file} was compiled {obstacle}, so it is compiled again from its ONNX", RuntimeWarning, stacklevel=3
    )
    return graph


def _regular_file(source: Source) -> ModelFile | None:
    """None for anything else, and for what cannot be opened, which the reader then explains."""
    if isinstance(source, str | os.PathLike):
        with contextlib.suppress(OSError, ClikaError):
            if (file := find_model(source)).path.is_file():
                return file
    return None


def _lookup(file: ModelFile, where: Placement | str, options: CompileOptions, optimize: bool) -> CacheLookup | None:
    """None if this load has no stable key, or there is no cache."""
    device: Device = installed().resolve(where)[0]
    if not device.is_host or (processor := device.fingerprint()) is None or shelf.folder_for("") is None:
        return None
    samples: Any = {} if options.sample_inputs is None else options.sample_inputs
    if not isinstance(samples, Mapping | list | tuple):
        return None
    samples = samples if isinstance(samples, Mapping) else dict(enumerate(samples))
    if not all(isinstance(sample, np.ndarray) for sample in samples.values()):
        return None
    observed = {name: observe(sample) for name, sample in samples.items()}  # All that the compiler sees of them.
    settled = attrs.evolve(options, sample_inputs=None, threads=options.threads or available_cpus())
    with contextlib.suppress(OSError):
        if (installation := fingerprints.installation(installed())) is not None:
            return CacheLookup(file, repr((installation, str(device), processor, settled, observed, bool(optimize))))
    return None


def _from_cache(entry: CacheEntry | None, where: Placement | str, options: CompileOptions) -> ModelGraph | None:
    if entry is None:
        return None
    try:
        return ModelGraph._from_stored(entry.graph, where, options, {}, keeper=entry.add)
    except Damaged:
        shelf.remove(entry.folder)
        return None


def _compiled(
    source: Source | ModelFile, where: Placement | str, options: CompileOptions, optimize: bool
) -> tuple[ModelGraph, bool]:
    """The graph, ready to be finalized, and whether all its transforms worked."""
    from clika_core._frontend.files.reading import is_pipe, read_model
    from clika_core._frontend.model.preparation import prepare
    from clika_core._optimizer.driver import are_built_in, optimize_in_place
    from clika_core._optimizer.last_position import keep_last_position

    def opened() -> ModelGraph:
        model = prepare(read_model(source), options.outputs, may_change=True)
        keep_last_position(model, options.last_position)
        # Placed before the slow steps, so that a wrong device is reported at once.
        return ModelGraph(model, options).to(where)

    graph = opened()
    if not optimize:
        return graph, True
    _progress.reached("optimizing the graph")
    if not is_pipe(source) and are_built_in(graph.transforms):
        # Reading again after a failure is cheaper than a copy every time.
        if optimize_in_place(graph.model, graph.transforms):
            return graph, True
        graph = opened()
    failures = graph.optimize().failures
    for name, error in failures.items():
        warning = RuntimeWarning(printable(f"transform {name!r} was undone: {type(error).__name__}: {error}"))
        warning.__cause__ = error
        warnings.warn(warning, stacklevel=4)
    return graph, not failures
