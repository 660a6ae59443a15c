"""Facts about a model's values that hold for every valid input, for transforms."""

from __future__ import annotations

import onnx_ir as ir

from clika_core._compiler.flat import Scope
from clika_core._compiler.tracing import Tracer, certain_part
from clika_core._errors import ClikaError
from clika_core._frontend.files.specs import spec_of
from clika_core._ir.dims import TooComplex
from clika_core._ir.nodes import Value
from clika_core.ops._context import Context


def analyze(model: ir.Model) -> dict[ir.Value, Value]:
    """What holds for each value of the main graph, whatever valid inputs it gets. The model is not changed.

    Each fact is a `Value` with `dtype`, `shape`, `constant` and `content`, any of which is None if unknown. Two sizes
    that compare equal are equal in every run. Values of subgraphs are left out. If the model's shapes or types do not
    fit together, only its constants have facts. The result goes stale when the model is edited.
    """
    scope = Scope(model.opset_imports)
    specs = [certain_part(spec_of(value)) for value in model.graph.inputs]
    try:
        graph = scope.convert(model.graph, {value.name or "" for value in model.graph.inputs})
        trace = Tracer(Context(sound=True), {}).trace(graph, specs)
    except (ClikaError, TooComplex):
        return dict(scope.values)
    return {source: trace.values.get(value, value) for source, value in scope.values.items()}


def declare_outputs(model: ir.Model) -> None:
    """Give each output without a type, such as an inner value asked for by name, the one that the graph implies."""
    undeclared = [value for value in model.graph.outputs if value.type is None]
    facts = analyze(model) if undeclared else {}
    for value in undeclared:
        if (known := facts.get(value)) is not None and known.dtype is not None:
            value.type = ir.TensorType(ir.DataType.from_numpy(known.dtype))
            if known.shape is not None:
                value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in known.shape])
