"""Tells whether a transform left a model valid."""

import onnx
import onnx_ir as ir

from clika_core._errors import invalid
from clika_core._files.validation import check_structure
from clika_core._plugins.registry import installed


class Checker:
    """Holds edited models against the one that they started from."""

    def __init__(self, original: ir.Model) -> None:
        self._original = original

    def check(self, model: ir.Model) -> None:
        """Raise unless the model is well formed and has the original's inputs and outputs."""
        for kind in ("inputs", "outputs"):
            before, after = ([value.name for value in getattr(m.graph, kind)] for m in (self._original, model))
            if before != after:
                raise invalid(f"the graph's {kind} changed from {before} to {after}")
        check_structure(model)

    def check_closely(self, model: ir.Model) -> None:
        """Also raise if the model gained an operator that nothing implements."""
        self.check(model)
        for domain, op_type in sorted(_operators(model) - _operators(self._original)):
            if not _is_known(model, domain, op_type):
                raise invalid(f"the graph gained the unknown operator {f'{domain}.{op_type}'.lstrip('.')}")


def _operators(model: ir.Model) -> set[tuple[str, str]]:
    return {(node.domain, node.op_type) for node in model.graph.all_nodes()}


def _is_known(model: ir.Model, domain: str, op_type: str) -> bool:
    if domain not in model.opset_imports:
        return False
    if onnx.defs.has(op_type, domain):
        return onnx.defs.has(op_type, model.opset_imports[domain], domain)
    registry = installed()
    return any(f"{domain}.{op_type}".lstrip(".") in registry.kernels(backend) for backend in registry.backends())
