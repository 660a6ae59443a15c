"""IOBinding: inputs and outputs that are given ahead of a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from clika_core._plugins.placement import Device
from clika_core._types import Array
from clika_core.ort._errors import Fail, InvalidArgument
from clika_core.ort._providers import device_named
from clika_core.ort._values import OrtValue, at_address

if TYPE_CHECKING:
    from clika_core.ort._options import RunOptions
    from clika_core.ort._session import InferenceSession


class IOBinding:
    """Results are copied into the bound buffers after the run, so an output may share its buffer with an input."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        #: A buffer, or the device on which a new one is wanted.
        self._outputs: dict[str, OrtValue | Device] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_ortvalue_input(
            name, at_address(device_named(device_type, device_id), element_type, shape, buffer_ptr)
        )

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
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
        """Without `buffer_ptr`, each run gives a new tensor on that device."""
        device = device_named(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name] = device
        elif element_type is None or shape is None:
            raise ValueError(f"the buffer for output {name!r} needs an element_type and a shape")
        else:
            self._outputs[name] = at_address(device, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """Those of the last run, in the order in which they were bound."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [result.numpy().copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        self._session._graph.device.synchronize()

    synchronize_outputs = synchronize_inputs

    def _run(self, session: InferenceSession, run_options: RunOptions | None) -> None:
        if not self._outputs:
            raise Fail("no output is bound")
        results = session.run_with_ort_values(list(self._outputs), self._inputs, run_options)
        self._results = [_deliver(*bound, result) for bound, result in zip(self._outputs.items(), results, strict=True)]
        self.synchronize_outputs()


def _deliver(name: str, target: OrtValue | Device, result: OrtValue) -> OrtValue:
    if isinstance(target, Device):
        return result._on(target)
    try:
        target.update_inplace(result)
    except InvalidArgument as error:
        raise InvalidArgument(f"output {name!r} does not fit its buffer: {error}") from None
    return target
