"""Padding with zeros before a convolution becomes the convolution's own.

Pools are left alone: MaxPool pads with minus infinity, and AveragePool may leave its padding out of the count.
"""

import onnx_ir as ir

from clika_core.transform import Editor, constant_of, rewrite
from clika_transforms._matching import input_at, integers, producer_of

_EXPLICIT = ("", "NOTSET", "VALID")


def fold_pads(model: ir.Model) -> bool:
    return rewrite(model, _fold, "Conv")


def _fold(editor: Editor, conv: ir.Node) -> None:
    pad = producer_of(conv.inputs[0], "Pad")
    if pad is None or not _fills_with_zero(pad) or conv.attributes.get_string("auto_pad", "") not in _EXPLICIT:
        return
    pads = _pads_of_every_axis(pad, len(editor.facts(conv.inputs[1]).shape or ()))
    if not pads or min(pads) < 0:
        return
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    spatial = before[2:] + after[2:]
    own = conv.attributes.get_ints("pads", [0] * len(spatial))
    if any(before[:2] + after[:2]) or len(own) != len(spatial) or not spatial or min(own) < 0:
        return
    if conv.attributes.get_string("auto_pad", "") == "VALID" and any(own):
        return
    editor.set_inputs(conv, [pad.inputs[0], *conv.inputs[1:]])
    conv.attributes.pop("auto_pad", None)
    conv.attributes.add(ir.AttrInt64s("pads", [a + b for a, b in zip(own, spatial, strict=True)]))


def _fills_with_zero(pad: ir.Node) -> bool:
    if pad.attributes.get_string("mode", "constant") != "constant" or pad.attributes.get_float("value", 0.0) != 0:
        return False
    fill = input_at(pad, 2)
    return fill is None or ((array := constant_of(fill)) is not None and not array.any())


def _pads_of_every_axis(pad: ir.Node, rank: int) -> list[int] | None:
    pads = integers(pad, "pads", 1)
    if pads is None or input_at(pad, 3) is None:
        return pads
    axes = integers(pad, "axes", 3)
    if axes is None or len(pads) != 2 * len(axes) or not all(-rank <= axis < rank for axis in axes):
        return None
    full = [0] * (2 * rank)
    for index, axis in enumerate(axes):
        full[axis % rank], full[axis % rank + rank] = pads[index], pads[index + len(axes)]
    return full
