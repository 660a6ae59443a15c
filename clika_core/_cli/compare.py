"""`clika compare`."""

import functools
from typing import Annotated

import attrs
import typer

from clika_core._cli.console import print_json, print_table, say, working
from clika_core._cli.differences import Comparison, Findings, fetch, first_parting
from clika_core._cli.inputs import InputOptions
from clika_core._cli.node_by_node import against_peer
from clika_core._cli.options import AsJson, Model, Optimized, Precision, RuntimeOptions, Threads, Tolerance
from clika_core._cli.peer import Peer
from clika_core._cli.values import seeded
from clika_core._errors import invalid
from clika_core._onnx_model import OnnxModel

_NUMPY = "numpy"
_DEVICES_HELP = "The reference, then the other: by default numpy,cpu, where numpy is the CPU without its JIT."


def compare(
    source: Model,
    inputs: InputOptions,
    devices: Annotated[str | None, typer.Option("--devices", "--device", metavar="A,B", help=_DEVICES_HELP)] = None,
    against: Annotated[Peer | None, typer.Option(help="Take this as the reference, for one device.")] = None,
    tolerance: Tolerance = None,
    threads: Threads = None,
    precision: Precision = "exact",
    optimize: Optimized = True,
    as_json: AsJson = False,
) -> None:
    """Find the first node at which clika and ONNX Runtime, two devices, or the JIT and numpy give different results.

    The exit status is 1 if there is one. Example: `clika compare model.onnx --against onnxruntime`
    """
    names = _names_of_sides(devices, against)
    model = OnnxModel.open(source)
    feeds = inputs.feeds(model)

    def runtime(name: str, optimize: bool) -> RuntimeOptions:
        device, jit = ("cpu", False) if name == _NUMPY else (name, True)
        return RuntimeOptions(device=device, jit=jit, threads=threads, precision=precision, optimize=optimize)

    if against:
        findings = against_peer(source, model, feeds, runtime(names[1], optimize), tolerance)
    else:
        # Optimized once for both, so that they have the same values.
        with working("Optimizing"), seeded(model).compile() as graph:
            if optimize:
                graph.optimize()
            model = OnnxModel.from_graph(graph)
        sides = [functools.partial(fetch, model, feeds, runtime(name, optimize=False)) for name in names]
        findings = Comparison(model, sides, tolerance).findings()
    if as_json:
        errors = {difference.value: difference.error for difference in findings.outputs}
        first = findings.first and attrs.asdict(findings.first) | {"only_when_fused": findings.only_when_fused}
        print_json({"devices": names, "errors": errors, "first_difference": first})
    else:
        _print(names, findings)
    if findings.first is not None:
        raise typer.Exit(1)


def _names_of_sides(devices: str | None, against: Peer | None) -> list[str]:
    default = "cpu" if against else f"{_NUMPY},cpu"
    names = [name.strip() for name in (default if devices is None else devices).split(",")]
    if against and len(names) != 1:
        raise invalid(f"with --against, --devices takes one, such as cuda or numpy, not {devices!r}")
    if not against and len(names) != 2:
        raise invalid(f"--devices takes two, such as cpu,cuda or numpy,cpu, not {devices!r}")
    return [against.value, *names] if against else names


def _print(names: list[str], findings: Findings) -> None:
    rows = [(output.value, f"{output.error:.2g}", "differs" * output.parts) for output in findings.outputs]
    print_table(["output", ">relative error", ""], rows)
    say()
    if (first := findings.first) is None:
        say(f"{names[0]} and {names[1]} agree at every node.")
        if first_parting(findings.outputs):
            say("Each node had the same inputs on both. The outputs drift apart as rounding errors add up.")
        return
    where = "no node" if first.node is None else f"{first.operator} node {first.node!r}"
    say(f"{names[0]} and {names[1]} part at {where}: its output {first.value!r} differs by {first.error:.2g}.")
    if findings.only_when_fused:
        say("The node is right by itself, and wrong once it is fused or merged with the nodes before it.")
    print_table(["device", "type", "kernel"], zip(names, first.types, [k or "" for k in first.kernels], strict=True))
