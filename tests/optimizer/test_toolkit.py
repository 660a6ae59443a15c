import re
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest
from support.rewrites import floats, operators, parse, prepared

from clika_core._plugins.registry import installed
from clika_core.transform import constant_of, rewrite

DOCS = Path(__file__).parents[2] / "docs"


def test_the_documented_example_runs():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (DOCS / "writing-a-transform.md").read_text(), re.DOTALL):
        exec(block, names)
    assert operators(names["graph"].model) == "Mul"
    assert [transform.name for transform in names["clika_transforms"]()] == ["multiply_by_reciprocal"]


def test_the_built_in_transforms_are_documented_in_order():
    section = (DOCS / "optimizing.md").read_text().split("## The built-in transforms")[1].split("\n## ")[0]
    built_in = [t.name for t in installed().transforms() if t.function.__module__.startswith("clika_transforms.")]
    assert re.findall(r"^\| `(\w+)`", section, re.MULTILINE) == built_in


def test_only_fixed_initializers_are_constants():
    model = parse("(float[2] x, float[2] w) => (float[2] y) { y = Sum(x, w, c) }", w=floats(2), c=floats(2))
    x, w, c = map(constant_of, prepared(model).graph[0].inputs)
    assert (x, w, c.tolist()) == (None, None, floats(2).tolist())
    with pytest.raises(ValueError, match="read-only"):
        c[0] = 1


def test_inserted_nodes_and_constants_get_names_of_their_own():
    def double_first(editor, node):
        editor.set_inputs(node, [editor.insert(node, "Mul", [node.inputs[0], floats(2)])])

    model = prepared(parse("(float[2] x) => (float[2] x_Mul_1, float[2] z) { x_Mul_1 = Neg(x) z = Abs(x) }"))
    assert not rewrite(model, double_first, "Exp")
    assert rewrite(model, double_first, "Neg", "Abs")
    assert operators(model) == "Mul Neg Mul Abs"
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
