"""`clika compare`."""

import bisect
from collections.abc import Sequence
from typing import Annotated, Any

import attrs
import onnx_ir as ir
import typer

from clika_core._cli.console import print_json, print_table, say, working
from clika_core._cli.inputs import InputOptions
from clika_core._cli.options import AsJson, Model, Optimized, Precision, RuntimeOptions, Threads, Tolerance
from clika_core._cli.values import allowed_error, error_of, ir_graph_of, seeded, type_of
from clika_core._errors import invalid
from clika_core._frontend.files.traversal import nodes_within
from clika_core._frontend.model.onnx_model import OnnxModel

_REFERENCE = "numpy"


@attrs.frozen
class Difference:
    """How far one value is from its reference. `types` and `kernels` have an entry for each side."""

    value: str
    error: float
    parts: bool
    types: tuple[str, ...]
    node: str | None
    operator: str | None
    kernels: tuple[str | None, ...]


def compare(
    source: Model,
    inputs: InputOptions,
    devices: Annotated[
        str, typer.Option(metavar="A,B", help="The reference, then the other. numpy is the CPU without its JIT.")
    ] = f"{_REFERENCE},cpu",
    tolerance: Tolerance = None,
    threads: Threads = None,
    precision: Precision = "exact",
    optimize: Optimized = True,
    as_json: AsJson = False,
) -> None:
    """Find the first node at which two devices, or the JIT and numpy, give different results.

    The exit status is 1 if there is one. Example: `clika compare model.onnx --devices cpu,cuda`
    """
    names = [name.strip() for name in devices.split(",")]
    if len(names) != 2:
        raise invalid(f"--devices takes two, such as cpu,cuda or numpy,cpu, not {devices!r}")
    model = OnnxModel.open(source)
    feeds = inputs.feeds(model)
    # Optimized once for both, so that they have the same values.
    with working("Optimizing"), seeded(model).compile() as graph:
        if optimize:
            graph.optimize()
        model = OnnxModel.from_graph(graph)
    runtime = RuntimeOptions(threads=threads, precision=precision, optimize=False)
    sides = [attrs.evolve(runtime, jit=False) if n == _REFERENCE else attrs.evolve(runtime, device=n) for n in names]
    comparison = _Comparison(model, sides, feeds, tolerance)
    outputs = comparison.of([spec.name for spec in model.outputs()])
    first = comparison.first_parting(outputs)
    if as_json:
        errors = {difference.value: difference.error for difference in outputs}
        print_json({"devices": names, "errors": errors, "first_difference": first and attrs.asdict(first)})
    else:
        _print(names, outputs, first)
    if first is not None:
        raise typer.Exit(1)


@attrs.frozen
class _Comparison:
    model: OnnxModel
    sides: Sequence[RuntimeOptions]
    feeds: dict[str, Any]
    tolerance: float | None

    @property
    def graph(self) -> ir.Graph:
        return ir_graph_of(self.model)

    def of(self, names: Sequence[str]) -> list[Difference]:
        """Run both sides with these values as the outputs."""
        results, kernels = [], []
        for side in self.sides:
            with side.load(self.model, outputs=names) as graph, working(f"Running on {graph.device}"):
                results.append(graph.run(self.feeds))
                kernels.append({node.name: node.kernel for node in graph.placement_report()})
        producers = {value.name: node for node in self.graph for value in node.outputs}
        differences = []
        for name, expected, found in zip(names, *results, strict=True):
            error, node = error_of(found, expected), producers.get(name)
            label, operator = (None, None) if node is None else (node.name or "", node.op_type)
            parts, types = error > allowed_error(expected, self.tolerance), (type_of(expected), type_of(found))
            used = tuple(table.get(label or "") for table in kernels)
            differences.append(Difference(name, error, parts, types, label, operator, used))
        return differences

    def first_parting(self, outputs: list[Difference]) -> Difference | None:
        everything = [value.name for node in self.graph for value in node.outputs if value.name]
        if everything and (first := _first(self.of(everything))):
            return first
        if _first(outputs) is None:
            return None
        # Fetching every value keeps nodes from fusing, which hid the difference. So cut the graph in one place only.
        counts = range(1, len(self.graph) + 1)
        index = bisect.bisect_left(counts, True, key=lambda count: self._parting_within(count) is not None)
        return self._parting_within(counts[index]) if index < len(counts) else _first(outputs)

    def _parting_within(self, count: int) -> Difference | None:
        """Among the values that the first `count` nodes hand on."""
        nodes = list(self.graph)
        read = {value for node in nodes[count:] for inner in nodes_within(node) for value in inner.inputs}
        handed = [value for node in nodes[:count] for value in node.outputs if value in read or value.is_graph_output()]
        return _first(self.of([value.name or "" for value in handed])) if handed else None


def _first(differences: list[Difference]) -> Difference | None:
    return next((difference for difference in differences if difference.parts), None)


def _print(names: list[str], outputs: list[Difference], first: Difference | None) -> None:
    rows = [(output.value, f"{output.error:.2g}", "differs" * output.parts) for output in outputs]
    print_table(["output", ">relative error", ""], rows)
    say()
    if first is None:
        say(f"{names[0]} and {names[1]} agree at every node.")
        return
    where = "no node" if first.node is None else f"{first.operator} node {first.node!r}"
    say(f"{names[0]} and {names[1]} part at {where}: its output {first.value!r} differs by {first.error:.2g}.")
    print_table(["device", "type", "kernel"], zip(names, first.types, first.kernels, strict=True))
