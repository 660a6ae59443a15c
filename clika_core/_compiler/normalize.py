"""Rewrites old operator versions to their newest form, so that kernels see one form of each."""

from collections.abc import Mapping

from clika_core._errors import ClikaError, invalid
from clika_core._ir.nodes import Node
from clika_core._plugins.operators import Operator
from clika_core.ops._catalog import custom_record, record_of
from clika_core.ops._upgrading import Rewrite

#: Some exporters write these values where they mean an attribute's default, and ONNX Runtime takes them so.
_UNSET = {"auto_pad": "", "stash_type": 0}


def normalize(node: Node, opset: int, custom: Mapping[str, Operator]) -> list[Node]:
    """The nodes that compute what `node` means at version `opset` of its domain, into the same output values.

    A node of a custom operator keeps its record from `custom`, whatever is registered later.
    """
    if opset < 6 and not node.domain:
        node.attributes.pop("consumed_inputs", None)
    if node.domain in ("", "com.microsoft"):
        _drop_unset_attributes(node)
    node.custom = custom_record(node.operator, custom)
    record = record_of(node)
    if record is None or not record.upgrades:
        return [node]
    rewrite = Rewrite(node, opset)
    for version in sorted(record.upgrades):
        if opset < version:
            try:
                record.upgrades[version](rewrite)
            except ClikaError:
                raise
            except Exception as error:
                raise invalid(f"{node}: upgrading it from opset {opset} failed: {error!r}") from error
    nodes = [*rewrite.before, node, *rewrite.after]
    for upgraded in nodes:
        upgraded.custom = custom_record(upgraded.operator, custom)
    return nodes


def _drop_unset_attributes(node: Node) -> None:
    for name, unset in _UNSET.items():
        value = node.attributes.get(name)
        if isinstance(value, str | int) and value == unset:
            del node.attributes[name]
