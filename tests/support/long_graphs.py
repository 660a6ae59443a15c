"""Graphs of any number of nodes, each of which gives its input `x`, of shape [N, 4], back as `y`."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

CONSTANTS = {"one": np.float32(1), "identity": np.eye(4, dtype=np.float32), "zero": np.int64(0)}
CONSTANTS |= {"flat": np.int64([-1]), "rows": np.int64([-1, 4]), "first": np.int64([0])}


def _chain(*links):
    """Each link is an operator, then its other inputs or its attributes."""

    def nodes(count):
        names = ["x", *(f"v{i}" for i in range(count - 1)), "y"]
        for i in range(count):
            operator, *rest = links[i % len(links)]
            attributes = rest.pop() if rest and isinstance(rest[-1], dict) else {}
            yield helper.make_node(operator, [names[i], *rest], [names[i + 1]], **attributes)

    return nodes


def _wide(count):
    """All but the last node are alive at once."""
    for i in range(count // 2):
        yield helper.make_node("Constant", [], [f"c{i}"], value_float=float(i))
        yield helper.make_node("Sub", ["x", f"c{i}"], [f"v{i}"])
    yield helper.make_node("Max", [f"v{i}" for i in range(count // 2)], ["y"])


def _layers(count):
    """All results wait for the end, as in a dense network."""
    names = ["x", *(f"v{i}" for i in range(count // 2))]
    for i in range(count // 2):
        yield helper.make_node("MatMul", [names[i], "identity"], [names[i + 1]])
    sums = [names[-1], *(f"m{i}" for i in range(count // 2 - 1)), "y"]
    for i in range(count // 2):
        yield helper.make_node("Max", [sums[i], names[-2 - i]], [sums[i + 1]])


KINDS = {
    "arithmetic": _chain(("Add", "one"), ("Neg",), ("Add", "one"), ("Neg",)),
    "views": _chain(("Transpose",), ("Reshape", "flat"), ("Reshape", "columns"), ("Transpose",)),
    "products": _chain(("MatMul", "identity")),
    "numpy only": _chain(("Compress", "all", {"axis": 1})),
    "alternating": _chain(("Compress", "all", {"axis": 1}), ("Abs",)),
    "wide": _wide,
    "layers": _layers,
}
CONSTANTS |= {"columns": np.int64([4, -1]), "all": np.ones(4, bool)}


def long_graph(kind, count):
    """As bytes. `count` is a multiple of four."""
    nodes = list(KINDS[kind](count))
    used = {name for node in nodes for name in node.input}
    constants = [numpy_helper.from_array(np.asarray(x), name) for name, x in CONSTANTS.items() if name in used]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", 4]) for name in "xy")
    graph = helper.make_graph(nodes, kind, [x], [y], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8).SerializeToString()
