"""clika behind `onnx.backend.base.Backend`. The module itself can be given to ONNX's BackendTest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx.backend import base

from clika_core._errors import ClikaError, Status, invalid
from clika_core._loading import load
from clika_core._plugins.registry import installed
from clika_core._runtime.model_graph import ModelGraph

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A prepared model. `graph` is its ModelGraph."""

    def __init__(self, graph: ModelGraph) -> None:
        self.graph = graph
        self._outputs = base.namedtupledict("Outputs", graph.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list, a dict or the only input. The outputs can be indexed by position and by name."""
        given = inputs if isinstance(inputs, Mapping | list | tuple) else [inputs]
        return self._outputs(*self.graph.run(given, options=kwargs.get("options")))


class Backend(base.Backend):
    """Devices are named as in ONNX ("CPU", "CUDA:1") or as in clika. Other keywords go to `clika.load`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether the named device can be used here."""
        try:
            installed().resolve(device.lower())
        except ClikaError:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Load the model, and tell whether it is supported. Any refusal but UNIMPLEMENTED is raised."""
        try:
            cls.prepare(model, device, **kwargs).graph.close()
        except ClikaError as error:
            if error.code is Status.UNIMPLEMENTED:
                return False
            raise
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        # ONNX's test runner passes its own tolerances along.
        """`clika.load` the model on the device. `rtol` and `atol` are ignored, and other keywords go to `load`."""
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return BackendRep(load(model, device.lower(), **options))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`inputs` is a dict, or has one array for each input that the node does not omit."""
        feeds = inputs if isinstance(inputs, Mapping) else _by_name([name for name in node.input if name], inputs)
        reads, writes = [[onnx.ValueInfoProto(name=name) for name in names if name] for names in (feeds, node.output)]
        versions = (schema.since_version for schema in onnx.defs.get_all_schemas() if schema.domain == node.domain)
        opset = onnx.helper.make_opsetid(node.domain, kwargs.pop("opset_version", max(versions, default=1)))
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", reads, writes), opset_imports=[opset])
        return cls.run_model(model, feeds, device, **kwargs)


def _by_name(names: Sequence[str], inputs: Sequence[Any]) -> dict[str, Any]:
    if len(inputs) != len(names):
        raise invalid(f"the node has {len(names)} inputs ({', '.join(names)}), but {len(inputs)} were given")
    return dict(zip(names, inputs, strict=True))


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
