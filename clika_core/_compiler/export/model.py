"""`Partition.to_onnx`: chooses the opsets, and puts the model together."""

from __future__ import annotations

import onnx

from clika_core._compiler.export import forms
from clika_core._compiler.export.sizes import SizeRebuilder
from clika_core._compiler.export.writer import Inexpressible, Writer
from clika_core._errors import invalid, unsupported
from clika_core._frontend.files.mapping import check_unchanged, drop_pages
from clika_core._ir.nodes import Node
from clika_core._plugins.partitions import Partition

OLDEST_OPSET = 11
#: From this opset on, few operators have changed their form, and most compilers read it.
PREFERRED_OPSET = 18


def export(partition: Partition, opset: int | None) -> onnx.ModelProto:
    newest = onnx.defs.onnx_opset_version()
    if opset is not None and (type(opset) is not int or not OLDEST_OPSET <= opset <= newest):
        raise invalid(f"to_onnx takes an opset from {OLDEST_OPSET} to {newest}, found {opset!r}")
    for candidate in range(PREFERRED_OPSET, newest + 1) if opset is None else [opset]:
        try:
            return _model(partition, _written(partition, candidate))
        except Inexpressible as error:
            problem = error
    raise unsupported(f"the partition cannot be written in {f'opset {opset}' if opset else 'any opset'}: {problem}")


def _written(partition: Partition, opset: int) -> Writer:
    writer = Writer({"": opset} | _other_opsets(partition), [*partition.inputs, *partition.outputs])
    SizeRebuilder(writer, partition.inputs).rebuild_all(partition.nodes)
    for node in partition.nodes:
        try:
            forms.write(writer, node)
        except Inexpressible as error:
            raise Inexpressible(f"{node} {error}") from error
    return writer


def _other_opsets(partition: Partition) -> dict[str, int]:
    opsets: dict[str, int] = {}
    for node in partition.nodes:
        if node.domain:
            opsets[node.domain] = max(opsets.get(node.domain, 1), _version_of(node))
    return opsets


def _version_of(node: Node) -> int:
    """The version of its domain in which the node's operator got its newest form."""
    if node.custom is not None:
        return max(node.custom.upgrades, default=1)
    if not onnx.defs.has(node.op_type, node.domain):
        return 1
    schema = onnx.defs.get_schema(node.op_type, domain=node.domain)
    return schema.since_version - 1 if schema.deprecated else schema.since_version


def _model(partition: Partition, writer: Writer) -> onnx.ModelProto:
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in writer.opsets.items()]
    ir_version = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
    model = onnx.ModelProto(ir_version=ir_version, opset_import=imports, producer_name="clika")
    graph, outputs = model.graph, set(partition.outputs)
    graph.name = "partition"
    graph.node.extend(writer.nodes)
    graph.input.extend(map(writer.declaration, partition.inputs))
    graph.output.extend(map(writer.declaration, partition.outputs))
    results = (value for node in partition.nodes for value in node.outputs if value is not None)
    graph.value_info.extend(writer.declaration(value) for value in results if value not in outputs)
    # One weight at a time, and never the whole model at once, which protobuf refuses to copy past 2 GB.
    for name, array in writer.constants.items():
        check_unchanged(array)
        graph.initializer.add().CopyFrom(onnx.numpy_helper.from_array(array, name))
        drop_pages(array)
    return model
