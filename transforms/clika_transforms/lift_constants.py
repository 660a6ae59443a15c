"""Constant nodes become initializers, so that the other transforms see one kind of constant."""

import numpy as np
import onnx_ir as ir

from clika_core.transform import Editor, rewrite

_PLAIN_VALUES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def lift_constants(model: ir.Model) -> bool:
    return rewrite(model, _lift, "Constant")


def _lift(editor: Editor, node: ir.Node) -> None:
    if len(node.attributes) != 1:
        return
    (name,) = node.attributes
    value = node.attributes[name].value
    if name == "value":
        editor.replace(node, [value])
    elif name in _PLAIN_VALUES:
        editor.replace(node, [np.array(value, _PLAIN_VALUES[name])])
    elif name in ("value_string", "value_strings"):
        editor.replace(node, [np.array(value, object)])
