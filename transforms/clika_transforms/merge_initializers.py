"""Small constants that are equal become one, so that the nodes which read them can be merged."""

from collections.abc import Hashable

import onnx_ir as ir

from clika_core.transform import graphs_within
from clika_transforms._matching import fingerprint


def merge_initializers(model: ir.Model) -> bool:
    changed = False
    for graph in graphs_within(model.graph):
        firsts: dict[Hashable, ir.Value] = {}
        for name, value in list(graph.initializers.items()):
            if value.const_value is None or value.is_graph_input() or value.is_graph_output():
                continue
            if (first := firsts.setdefault(fingerprint(value.const_value), value)) is not value:
                value.replace_all_uses_with(first)
                del graph.initializers[name]
                changed = True
    return changed
