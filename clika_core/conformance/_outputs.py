"""The check that a graph gives the expected outputs, however it is called."""

from __future__ import annotations

import concurrent.futures
import copy
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from clika_core._errors import ClikaError, Status
from clika_core._plugins.placement import Device
from clika_core._runtime.model_graph import ModelGraph
from clika_core.conformance._cases import Model, Settings
from clika_core.conformance._comparison import Tolerance, compare, require

THREADS = 4
RUNS_PER_THREAD = 8


@attrs.frozen
class DataSet:
    inputs: Mapping[str, Any]
    outputs: Sequence[Any]


@attrs.frozen
class ExpectedOutputs:
    """The check that one graph gives each data set's outputs, in fresh memory, and leaves its inputs alone.

    Each round calls the same graph in another way, so a later round also finds what an earlier one spoilt.
    """

    model: Model
    data_sets: Sequence[DataSet]
    tolerance: Tolerance
    #: Data sets that also run at once from several threads, and then on a stream of their own.
    concurrent_data_sets: Sequence[DataSet] = ()

    def __call__(self, settings: Settings) -> None:
        with settings.load(self.model) as graph:
            for run_round in (self._after_other_values, self._with_odd_strides, self._from_the_device):
                for number, data in enumerate(self.data_sets):
                    run_round(graph, data, f" of data set {number}" if self.data_sets[1:] else "")
            if self.concurrent_data_sets:
                self._from_many_threads(graph)
                graph.to(graph.device.stream())
                for data in self.concurrent_data_sets:
                    self._check(graph, data, dict(data.inputs), " on a stream")

    def _after_other_values(self, graph: ModelGraph, data: DataSet, where: str) -> None:
        """Finds what is cached by shape or by address, and outputs that a later run overwrites."""
        inputs = copy.deepcopy(dict(data.inputs))
        earlier = _run_on_other_values(graph, inputs)
        outputs = self._check(graph, data, inputs, where)
        others = [x for x in (*inputs.values(), *earlier) if isinstance(x, np.ndarray)]
        for name, output in zip(graph.output_names, outputs, strict=True):
            if isinstance(output, np.ndarray):
                is_fresh = not any(np.shares_memory(output, other) for other in others)
                require(is_fresh, f"output {name!r}{where} shares memory with an input or another output")
                others.append(output)

    def _with_odd_strides(self, graph: ModelGraph, data: DataSet, where: str) -> None:
        inputs = {name: _with_odd_strides(value) for name, value in data.inputs.items()}
        self._check(graph, data, inputs, f"{where} in a second run, with strided inputs")

    def _from_the_device(self, graph: ModelGraph, data: DataSet, where: str) -> None:
        """A host input reaches a kernel as a copy, so only this round sees a kernel write to its input."""
        device = graph.device
        if device.is_host or not data.inputs or not _can_hold(device, [*data.inputs.values(), *data.outputs]):
            return
        inputs = {name: device.upload(array.copy()) for name, array in data.inputs.items()}
        outputs = graph.run(inputs)
        _run_on_other_values(graph, copy.deepcopy(dict(data.inputs)))
        inputs = {name: device.download(tensor) for name, tensor in inputs.items()}
        outputs = [device.download(tensor) for tensor in outputs]
        self._compare(graph, data, inputs, outputs, f"{where} with the inputs on the device")

    def _from_many_threads(self, graph: ModelGraph) -> None:
        data_sets = list(self.concurrent_data_sets)
        turns = [data_sets[turn % len(data_sets)] for turn in range(THREADS * RUNS_PER_THREAD)]
        usual_interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-6)  # So that threads take turns in the middle of a kernel.
        try:
            with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
                results = list(pool.map(lambda data: graph.run(dict(data.inputs)), turns))
        finally:
            sys.setswitchinterval(usual_interval)
        for data, outputs in zip(turns, results, strict=True):
            self._compare(graph, data, {}, outputs, " while other threads run")

    def _check(self, graph: ModelGraph, data: DataSet, inputs: dict[str, Any], where: str) -> list[Any]:
        outputs = graph.run(inputs)
        self._compare(graph, data, inputs, outputs, where)
        return outputs

    def _compare(
        self, graph: ModelGraph, data: DataSet, inputs: Mapping[str, Any], outputs: Sequence[Any], where: str
    ) -> None:
        require(len(outputs) == len(data.outputs), f"expected {len(data.outputs)} outputs, found {len(outputs)}")
        for name, found, expected in zip(graph.output_names, outputs, data.outputs, strict=True):
            compare(f"output {name!r}{where}", found, expected, self.tolerance)
        for name, found in inputs.items():
            compare(f"input {name!r}{where}, which must not change", found, data.inputs[name])


def _run_on_other_values(graph: ModelGraph, inputs: dict[str, Any]) -> list[Any]:
    """Run on these very arrays with their floats in reverse order, and then restore them.

    Vectors after the first input keep their order, since they are often scales or bounds.
    """
    originals = [
        (array, array.copy())
        for position, array in enumerate(inputs.values())
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.ndim > (position > 0)
    ]
    outputs = []
    for array, original in originals:
        array[...] = np.flip(original)
    try:
        outputs = graph.run(inputs) if originals else []
    except ClikaError as error:
        if error.code is Status.INTERNAL:  # Any other refusal is fair: the other values need not be valid.
            raise
    for array, original in originals:
        array[...] = original
    return outputs


def _with_odd_strides(value: Any) -> Any:
    """A copy that lies in memory backwards, and with its first axis fastest."""
    if not isinstance(value, np.ndarray) or not value.ndim:
        return copy.deepcopy(value)
    return np.flip(np.flip(value).copy(order="F"))


def _can_hold(device: Device, values: Sequence[Any]) -> bool:
    """A graph may serve a type that its device cannot store, by never uploading it."""
    if not all(isinstance(value, np.ndarray) and value.dtype != object for value in values):
        return False
    return all(can_store(device, dtype) for dtype in {value.dtype for value in values})


def can_store(device: Device, dtype: np.dtype) -> bool:
    """The interface does not say how a device refuses a type, so any error counts as a refusal."""
    try:
        return bool(device.upload(np.zeros(1, dtype)).dtype == dtype)
    except Exception:
        return False
