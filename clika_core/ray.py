"""Batch inference on Ray Data. It needs the extra `ray`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from clika_core._errors import ClikaError, Status, invalid
from clika_core._frontend.files.reading import Source
from clika_core._onnx_model import OnnxModel
from clika_core._types import Array, CompileOptions

if TYPE_CHECKING:
    from ray.data import Dataset

__all__ = ["infer"]


def infer(
    dataset: Dataset,
    model: OnnxModel | Source,
    *,
    batch_size: int = 64,
    actors: int | None = None,
    num_cpus: float = 1,
    num_gpus: float = 0,
    device: str | None = None,
    columns: Mapping[str, str] | None = None,
    keep: Sequence[str] | None = None,
    options: CompileOptions | None = None,
) -> Dataset:
    """The dataset with one more column for each of the model's outputs, computed lazily by a pool of actors.

    Each actor serves one graph, with as many threads as it has CPUs, and on CUDA if it has a GPU. Without `actors`,
    the pool grows with the work. An input reads the column of its name, unless `columns` maps it to another.
    `keep` names the dataset's own columns that stay; by default all do. A column of lists is converted to the input's
    type, and the lists of a batch must have one shape. Any other column must have that type already.
    """
    try:
        import ray
        from ray.data import ActorPoolStrategy
    except ImportError:
        raise ClikaError(Status.UNAVAILABLE, "Ray Data needs an extra: pip install 'clika[ray]'") from None
    model = model if isinstance(model, OnnxModel) else OnnxModel.open(model)
    options, columns = options or CompileOptions(), dict(columns or {})
    # Here, so that a bad model is one error and not a failure in every actor.
    with model.compile(options) as graph:
        if unknown := [name for name in columns if name not in graph.input_names]:
            raise invalid(f"columns maps {unknown[0]!r}, but the model's inputs are {graph.input_names}")
        job = _Job({name: columns.get(name, name) for name in graph.input_names}, keep, device, options)
    return dataset.map_batches(
        _Inference,
        # Through the object store, so that the other machines need no copy of the file.
        fn_constructor_args=(job, [ray.put(model)]),
        batch_size=batch_size,
        batch_format="numpy",
        compute=ActorPoolStrategy(size=actors),
        num_cpus=num_cpus,
        num_gpus=num_gpus,
    )


@attrs.frozen
class _Job:
    columns: Mapping[str, str]
    keep: Sequence[str] | None
    device: str | None
    options: CompileOptions

    def placement(self, resources: Mapping[str, float]) -> tuple[str, int]:
        """The device and the thread count for an actor. Ray lets it see its own GPUs only."""
        device = self.device or ("cuda" if resources.get("GPU") else "cpu")
        return device, self.options.threads or max(1, math.floor(resources.get("CPU", 1)))


class _Inference:
    """An actor. Ray restarts one that dies, and gives its unfinished batches out again."""

    def __init__(self, job: _Job, references: list[Any]) -> None:
        import ray

        (model,) = ray.get(references)
        device, threads = job.placement(ray.get_runtime_context().get_assigned_resources())
        self._job, self._graph = job, model.compile(attrs.evolve(job.options, threads=threads)).to(device)
        self._graph.optimize()
        self._graph.finalize()

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        keep = list(batch) if self._job.keep is None else self._job.keep
        if missing := [column for column in (*self._job.columns.values(), *keep) if column not in batch]:
            raise invalid(f"the dataset has no column {missing[0]!r}; its columns are {list(batch)}")
        results = self._graph.run({name: _as_input(batch[column]) for name, column in self._job.columns.items()})
        outputs, rows = dict(zip(self._graph.output_names, results, strict=True)), len(next(iter(batch.values())))
        for name, result in outputs.items():
            shape = list(result.shape) if hasattr(result, "shape") else [len(result or ())]
            if shape[:1] != [rows]:
                raise invalid(f"output {name!r} has the shape {shape}, not one entry for each of {rows} rows")
        return {column: batch[column] for column in keep} | outputs


def _as_input(column: Any) -> Any:
    """Ray gives a column of lists as an object array of rows. As nested lists, a run stacks and converts them."""
    is_nested = isinstance(column, np.ndarray) and column.dtype == object
    return [_as_input(row) for row in column] if is_nested else column
