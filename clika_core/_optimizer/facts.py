"""One analysis of a model, shared by the transforms that keep the meaning of every value."""

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from clika_core._compiler.analysis import analyze
from clika_core._ir.nodes import Value

_META_KEY = "clika.facts"


class Facts:
    """What is known about the main graph's values, worked out when it is first asked for."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._known: dict[ir.Value, Value] | None = None

    @classmethod
    def of(cls, model: ir.Model) -> "Facts":
        """Those that are being shared, or else new ones."""
        return model.meta.get(_META_KEY) or cls(model)

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        self._model.meta[_META_KEY] = self
        try:
            yield
        finally:
            del self._model.meta[_META_KEY]

    def known(self) -> dict[ir.Value, Value]:
        if self._known is None:
            self._known = analyze(self._model)
        return self._known

    def forget(self) -> None:
        self._known = None

    def refresh(self) -> bool:
        """Start again if the graph has gained nodes that the analysis has not seen, and say so."""
        known = self._known
        if known and any(value not in known and value.name for node in self._model.graph for value in node.outputs):
            self.forget()
        return known is not self._known
