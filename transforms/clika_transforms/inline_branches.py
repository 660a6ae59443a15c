"""An If whose condition is constant becomes the branch that it takes."""

import onnx_ir as ir

from clika_core.transform import Editor, constant_of, rewrite


def inline_branches(model: ir.Model) -> bool:
    return rewrite(model, _inline, "If")


def _inline(editor: Editor, node: ir.Node) -> None:
    condition = constant_of(node.inputs[0])
    if condition is None or condition.size != 1 or node.graph is None:
        return
    branch = node.attributes["then_branch" if condition.item() else "else_branch"].as_graph()
    if branch.inputs or len(branch.outputs) != len(node.outputs):
        return
    results, nodes = list(branch.outputs), list(branch)
    branch.outputs.clear()
    for name in list(branch.initializers):
        node.graph.initializers[name] = branch.initializers.pop(name)
    branch.remove(nodes)
    node.prepend(nodes)
    editor.replace(node, results)
