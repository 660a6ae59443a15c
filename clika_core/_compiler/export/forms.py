"""The nodes that cannot be written as they stand: those with meanings of clika's own, or that older opsets lack."""

from __future__ import annotations

from collections.abc import Callable

import attrs
import numpy as np

from clika_core._compiler.export.writer import Inexpressible, Writer, type_code
from clika_core._compiler.half.widening import Weight
from clika_core._ir import dims
from clika_core._ir.graph import subgraphs
from clika_core._ir.nodes import Node, Value
from clika_core.ops._upgrading import ints

_FLOAT = type_code(np.dtype(np.float32))
#: The opset that brought a value of an attribute. A schema lists only the attributes' names.
_VALUES_SINCE = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{(op, "reduction", how): 18 for op in ("ScatterElements", "ScatterND") for how in ("max", "min")},
}
#: The opset in which an operator got the meaning that it has now, under an unchanged form.
_MEANINGS_SINCE = {"GroupNormalization": 21, "GridSample": 20}
#: What exporters write where they mean the default.
_PLACEHOLDERS = {"auto_pad": "", "stash_type": 0}


def write(writer: Writer, node: Node) -> None:
    if subgraphs(node):
        raise Inexpressible("has a subgraph; leave such nodes to clika")
    if writer.opset < (needed := _oldest_opset(node)):
        raise Inexpressible(f"needs opset {needed}")
    attributes = {k: v for k, v in node.attributes.items() if k not in _PLACEHOLDERS or v != _PLACEHOLDERS[k]}
    # A compiler with `half_weights` gets such a weight in the place of its Cast.
    is_cast = node.operator == "Cast"
    inputs = [
        writer.compute("Cast", x, dtype=np.float32, to=_FLOAT) if isinstance(x, Weight) and not is_cast else x
        for x in node.inputs
    ]
    _FORMS.get(node.operator, _as_it_is)(writer, attrs.evolve(node, inputs=inputs, attributes=attributes))


def _oldest_opset(node: Node) -> int:
    first = node.input(0) or Value("")
    if node.operator == "Gemm" and len(first.shape or ()) != 2:
        return 29
    if node.operator == "Mod" and "float" in str(first.dtype) and not node.attributes.get("fmod"):
        return 28
    words = [(node.operator, name, value) for name, value in node.attributes.items() if isinstance(value, str)]
    return max([_MEANINGS_SINCE.get(node.operator, 0), *(_VALUES_SINCE.get(word, 0) for word in words)])


def _as_it_is(writer: Writer, node: Node) -> None:
    writer.add(node.op_type, node.inputs, node.outputs, node.attributes, node.domain, node.name)


def _softmax(writer: Writer, node: Node) -> None:
    """Before opset 13 it is over all axes from `axis` on, which `flatten=1` stands for. Since then, over that one."""
    x = node.inputs[0]
    assert x is not None and x.shape is not None
    last = len(x.shape) - 1
    axis = node.attributes.get("axis", -1) % len(x.shape)
    if axis == last or bool(node.attributes.get("flatten")) == (writer.opset < 13):
        writer.add(node.op_type, [x], node.outputs, {"axis": axis}, name=node.name)
    elif writer.opset < 13:
        swap = [last if i == axis else axis if i == last else i for i in range(len(x.shape))]
        y = writer.compute(node.op_type, writer.compute("Transpose", x, perm=swap), axis=last)
        writer.add("Transpose", [y], node.outputs, {"perm": swap}, name=node.name)
    else:
        y = writer.compute(node.op_type, writer.compute("Flatten", x, axis=axis), axis=1)
        shape = writer.compute("Shape", x, dtype=np.int64)
        writer.add("Reshape", [y, shape], node.outputs, {"allowzero": int(writer.opset >= 14)}, name=node.name)


def _resize(writer: Writer, node: Node) -> None:
    x, roi, scales, sizes = map(node.input, range(4))
    if writer.opset < 13:  # These two were required, and might be empty.
        roi, scales = (value or Value.of(np.empty(0, np.float32)) for value in (roi, scales))
    if node.attributes.get("nearest_mode") == "ceil_if_shrinking":
        assert scales is not None
        one = Value.of(np.float32(1))
        shrinking, growing = (writer.compute(op, scales, one) for op in ("Min", "Max"))
        x = writer.compute("Resize", x, roi, shrinking, **node.attributes | {"nearest_mode": "ceil"})
        scales, node.attributes["nearest_mode"] = growing, "floor"
    _as_it_is(writer, attrs.evolve(node, inputs=[x, roi, scales, sizes]))


def _split(writer: Writer, node: Node) -> None:
    """Without lengths, it needs `num_outputs` from opset 18 on. Before that, the parts had to be equal."""
    node.attributes.pop("num_outputs", None)
    axis = node.attributes.get("axis", 0)
    lengths = [y.shape[axis] if y is not None and y.shape is not None else None for y in node.outputs]
    if node.input(1) is None and writer.opset >= 18:
        node.attributes["num_outputs"] = len(lengths)
    elif node.input(1) is None and len(set(lengths)) > 1:
        numbers = [length for length in lengths if isinstance(length, int)]
        if numbers != lengths:
            raise Inexpressible("needs opset 18 for parts that may be unequal")
        node.inputs[1:] = [ints(*numbers)]
    _as_it_is(writer, node)


def _reshape(writer: Writer, node: Node) -> None:
    """`allowzero` is newer than many a compiler, and means nothing for a target without zeros."""
    target = node.inputs[1]
    if target is not None and target.constant is not None and target.constant.all():
        node.attributes.pop("allowzero", None)
    _as_it_is(writer, node)


def _concat(writer: Writer, node: Node) -> None:
    """clika skips an empty input whose other sizes differ, which ONNX's checker would refuse."""
    filled = [x for x in node.inputs if x is not None and dims.product(x.shape or ()) != 0]
    _as_it_is(writer, attrs.evolve(node, inputs=[*filled] or node.inputs))


def _pool(writer: Writer, node: Node) -> None:
    """Before opset 22, `ceil_mode` could add a window that starts in the padding."""
    kernel, given = node.attributes["kernel_shape"], node.attributes.get
    ones, end_pads = (1,) * len(kernel), given("pads", (0,) * 2 * len(kernel))[len(kernel) :]
    axes = zip(kernel, given("dilations", ones), given("strides", ones), end_pads, strict=False)
    may_start_in_padding = any(pad + stride > (taps - 1) * dilation + 1 for taps, dilation, stride, pad in axes)
    if given("ceil_mode") and may_start_in_padding and writer.opset < 22:
        raise Inexpressible("needs opset 22 for its ceil_mode")
    if given("dilations") == ones:  # The default, which the schema does not state.
        del node.attributes["dilations"]
    _as_it_is(writer, node)


def _mean_variance_norm(writer: Writer, node: Node) -> None:
    """ONNX's checker fails on the operator's function body if the axes are left to their default."""
    node.attributes.setdefault("axes", (0, 2, 3))
    _as_it_is(writer, node)


def _simplified_layer_norm(writer: Writer, node: Node) -> None:
    """ONNX Runtime keeps it in ONNX's own domain, where the checker knows only its standard twin."""
    _as_it_is(writer, attrs.evolve(node, op_type="RMSNormalization"))


def _gather_block_quantized(writer: Writer, node: Node) -> None:
    """`output_dtype` is clika's own attribute. Without it, the result has the type of the scales."""
    if to := node.attributes.pop("output_dtype", None):
        node.inputs[2] = writer.compute("Cast", node.inputs[2], dtype=np.float32, to=to)
    _as_it_is(writer, node)


_FORMS: dict[str, Callable[[Writer, Node], None]] = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    "Resize": _resize,
    "Split": _split,
    "Reshape": _reshape,
    "Concat": _concat,
    "MeanVarianceNormalization": _mean_variance_norm,
    "SimplifiedLayerNormalization": _simplified_layer_norm,
    "com.microsoft.GatherBlockQuantized": _gather_block_quantized,
}
