"""Tells whether a transform left a model valid."""

import functools

import onnx
import onnx_ir as ir

from clika_core._compiler.flat import Scope
from clika_core._compiler.tracing import Tracer
from clika_core._errors import ClikaError, invalid
from clika_core._frontend.files.specs import spec_of
from clika_core._frontend.files.validation import check_structure
from clika_core._frontend.model.schemas import check_node
from clika_core._plugins.registry import installed
from clika_core.ops._context import Context


class Checker:
    """Holds edited models against the one that they started from. A fault that it already had is nobody's doing."""

    def __init__(self, original: ir.Model) -> None:
        self._original, self._ports = original, _port_names(original)

    def check(self, model: ir.Model) -> None:
        """Raise unless the model is well formed and has the original's inputs and outputs."""
        for kind, after in _port_names(model).items():
            if (before := self._ports[kind]) != after:
                raise invalid(f"the graph's {kind} changed from {before} to {after}")
        check_structure(model)

    def check_closely(self, model: ir.Model) -> None:
        """Also check each node's operator, operands, types and shapes, which takes much longer."""
        self.check(model)
        for node in model.graph.all_nodes():
            check_node(node, model.opset_imports)
        for domain, op_type in sorted(_operators(model) - _operators(self._original)):
            if not _is_known(model, domain, op_type):
                name = f"{domain}.{op_type}".lstrip(".")
                raise invalid(f"the graph gained {name}, which is no operator of opset {model.opset_imports[domain]}")
        if self._original_has_sound_types:
            _check_types(model)

    @functools.cached_property
    def _original_has_sound_types(self) -> bool:
        try:
            _check_types(self._original)
        except ClikaError:
            return False
        return True


def _port_names(model: ir.Model) -> dict[str, list[str | None]]:
    return {kind: [value.name for value in getattr(model.graph, kind)] for kind in ("inputs", "outputs")}


def _operators(model: ir.Model) -> set[tuple[str, str]]:
    return {(node.domain, node.op_type) for node in model.graph.all_nodes()}


def _is_known(model: ir.Model, domain: str, op_type: str) -> bool:
    if onnx.defs.has(op_type, domain):
        return onnx.defs.has(op_type, model.opset_imports[domain], domain)
    registry = installed()
    name = f"{domain}.{op_type}".lstrip(".")
    return name in registry.operators() or any(name in registry.kernels(backend) for backend in registry.backends())


def _check_types(model: ir.Model) -> None:
    specs = [spec_of(value) for value in model.graph.inputs]
    graph = Scope(model.opset_imports).convert(model.graph, {spec.name for spec in specs})
    results = Tracer(Context(sound=True), {}).trace(graph, specs).outputs
    for spec, result in zip(graph.output_specs, results, strict=True):
        if spec.dtype is not None and result.dtype is not None and spec.dtype != result.dtype:
            raise invalid(f"the output {spec.name!r} is declared {spec.dtype}, but the graph gives {result.dtype}")
