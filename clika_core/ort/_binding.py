"""IOBinding: inputs and outputs that are given ahead of a run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from clika_core._plugins.placement import Device
from clika_core._runtime.model_graph import ModelGraph
from clika_core._types import Array
from clika_core.ort._errors import Fail, InvalidArgument
from clika_core.ort._options import RunOptions
from clika_core.ort._providers import device_named
from clika_core.ort._values import OrtValue, OrtValueVector, at_address


class _Session(Protocol):
    """What a binding needs of its InferenceSession."""

    _graph: ModelGraph

    def run_with_ort_values(self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None) -> Any: ...


class IOBinding:
    """Inputs and outputs for `run_with_iobinding`, which stay bound from run to run. Binding a name again replaces it.

    Results are copied into the bound buffers after the run, so an output may share its buffer with an input.
    """

    def __init__(self, session: _Session) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        #: A buffer, or the device on which a new one is wanted.
        self._outputs: dict[str, OrtValue | Device] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Bind an array. If it is contiguous, each run reads its current contents."""
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """Bind row-major memory on the CPU or a CUDA device by its address. The caller keeps that memory alive."""
        self.bind_ortvalue_input(
            name, at_address(device_named(device_type, device_id), element_type, shape, buffer_ptr)
        )

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Bind a value on any device. Each run reads its current contents."""
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Bind memory by its address, as `bind_input` does. Without `buffer_ptr`, each run makes a new tensor."""
        device = device_named(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name] = device
        elif element_type is None or shape is None:
            raise ValueError(f"the buffer for output {name!r} needs an element_type and a shape")
        else:
            self._outputs[name] = at_address(device, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Have each run fill this value. A result of another type or shape raises InvalidArgument."""
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """Those of the last run, in the order in which they were bound."""
        return list(self._results)

    def get_outputs_as_ortvaluevector(self) -> OrtValueVector:
        """The same values as `get_outputs`."""
        return OrtValueVector(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies of `get_outputs`, as arrays on the host."""
        return [result.numpy().copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        """Unbind every input."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Unbind every output, and forget the last run's results."""
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Wait for all work, on any stream, on the session's device and on those of the bound inputs."""
        for device in self._devices_of(self._inputs.values()):
            device.synchronize_all()

    def synchronize_outputs(self) -> None:
        """Wait for all work, on any stream, on the session's device and on those of the bound outputs."""
        for device in self._devices_of(self._outputs.values()):
            device.synchronize_all()

    def _run(self, session: _Session, run_options: RunOptions | None) -> None:
        if not self._outputs:
            raise Fail("no output is bound")
        results = session.run_with_ort_values(list(self._outputs), self._inputs, run_options)
        for device in {target._device for target in self._outputs.values() if isinstance(target, OrtValue)}:
            device.synchronize_all()  # Any stream may still be using the buffers.
        self._results = [_deliver(*bound, result) for bound, result in zip(self._outputs.items(), results, strict=True)]
        for device in self._devices_of(self._results):
            device.synchronize()

    def _devices_of(self, bound: Iterable[OrtValue | Device]) -> set[Device]:
        return {self._session._graph.device, *(item if isinstance(item, Device) else item._device for item in bound)}


def _deliver(name: str, target: OrtValue | Device, result: OrtValue) -> OrtValue:
    if isinstance(target, Device):
        return result._on(target)
    try:
        target.update_inplace(result)
    except InvalidArgument as error:
        raise InvalidArgument(f"output {name!r} does not fit its buffer: {error}") from None
    return target
