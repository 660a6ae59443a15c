"""`clika inspect`."""

from collections import Counter
from typing import Any

import onnx_ir as ir

from clika_core._cli import decoders
from clika_core._cli.console import print_json, print_table, say, size, working
from clika_core._cli.options import AsJson, Compiled, DeviceName, ModelOrFolder, RuntimeOptions, Variant
from clika_core._errors import ClikaError, Status
from clika_core._frontend.files.traversal import graphs_within, tensors_of
from clika_core._onnx_model import OnnxModel
from clika_core._printable import printable
from clika_core._types import CompileOptions, TensorSpec

_FIELDS = ("ir_version", "producer_name", "producer_version", "domain", "model_version", "doc_string")
# A vocabulary or a licence is often kept among the metadata.
_LONGEST_TEXT = 200


def inspect(
    source: ModelOrFolder,
    device: DeviceName = "cpu",
    file: Variant = None,
    compiled: Compiled = False,
    as_json: AsJson = False,
) -> None:
    """Show a model's metadata, inputs, outputs, operators and parameters, and what a device would not support."""
    path = decoders.model_file(source, file)
    model = RuntimeOptions(device).open(path, compiled).model
    # The compiled form has the local functions inlined, so it counts the operators that really run.
    with model.compile(CompileOptions(cpu_fallback=False, jit=False)).to(device) as graph:
        facts = {name: getattr(model, name) for name in _FIELDS}
        facts |= {"opset_imports": dict(model.opset_imports), "metadata": dict(model.metadata)}
        facts |= {"inputs": [*map(_port, model.inputs())], "outputs": [*map(_port, model.outputs())]}
        facts |= _counts(graph.model) | {"device": str(graph.device), "unsupported": None}
        try:
            with working(f"Planning for {graph.device}"):
                graph.optimize()
                graph.finalize()
        except ClikaError as error:
            if error.code is not Status.UNIMPLEMENTED:
                raise
            facts["unsupported"] = error.message
        if not compiled and decoders.is_decoder(source, path, model):
            facts["decoder"] = decoders.describe(path, graph)
    if as_json:
        print_json(facts)
    else:
        _print(facts, model)


def _port(spec: TensorSpec) -> dict[str, Any]:
    dtype = None if spec.dtype is None else "string" if spec.dtype == object else spec.dtype.name
    return {"name": spec.name, "kind": spec.kind, "dtype": dtype, "dims": spec.dims, "dim_names": spec.dim_names}


def _counts(model: ir.Model) -> dict[str, Any]:
    nodes = [node for graph in graphs_within(model.graph) for node in graph]
    operators = Counter(f"{node.domain}.{node.op_type}".removeprefix(".") for node in nodes)
    tensors = list(tensors_of(model))
    return {
        "nodes": len(nodes),
        "operators": dict(operators.most_common()),
        "parameters": sum(tensor.size for tensor in tensors),
        "parameter_bytes": sum(tensor.nbytes for tensor in tensors),
    }


def _print(facts: dict[str, Any], model: OnnxModel) -> None:
    rows = [(name.replace("_", " "), str(facts[name])) for name in _FIELDS if facts[name]]
    rows.append(("opsets", ", ".join(f"{domain or 'ai.onnx'} {n}" for domain, n in model.opset_imports.items())))
    rows.append(("parameters", f"{facts['parameters']:,} ({size(facts['parameter_bytes'])})"))
    rows.append(("nodes", f"{facts['nodes']:,}"))
    rows += [(f"metadata {key}", text) for key, text in model.metadata.items()]
    print_table(["", ""], [(name, text[:_LONGEST_TEXT] + "..." * (len(text) > _LONGEST_TEXT)) for name, text in rows])
    for title, specs in ("input", model.inputs()), ("output", model.outputs()):
        say()
        ports = [(spec.name, str(spec).removeprefix(f"{printable(spec.name)}: ")) for spec in specs]
        print_table([title, "type"], decoders.by_layer(ports) if "decoder" in facts else ports)
    if "decoder" in facts:
        say()
        print_table(["decoder", ""], decoders.description_rows(facts["decoder"]))
    say()
    print_table(["operator", ">count"], facts["operators"].items())
    say()
    say(facts["unsupported"] or f"Every operator is supported on {facts['device']}.")
