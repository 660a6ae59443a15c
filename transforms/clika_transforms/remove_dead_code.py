"""Nodes and initializers that no output depends on are removed. Inputs, and their default values, stay."""

import onnx_ir as ir

from clika_core.transform import Editor, graphs_within, rewrite
from clika_transforms._matching import is_used


def remove_dead_code(model: ir.Model) -> bool:
    changed = rewrite(model, _remove_if_unused, backwards=True)
    for graph in graphs_within(model.graph):
        for name, value in list(graph.initializers.items()):
            if not value.is_graph_input() and not is_used(value):
                del graph.initializers[name]
                changed = True
    return changed


def _remove_if_unused(editor: Editor, node: ir.Node) -> None:
    if not any(map(is_used, node.outputs)):
        editor.remove(node)
