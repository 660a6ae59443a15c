"""A cast that loses nothing is skipped by a cast that follows it."""

import onnx_ir as ir

from clika_core.transform import Editor, rewrite
from clika_transforms._matching import HALF_TYPES, producer_of

_T = ir.DataType
_SIGNIFICAND_BITS = {_T.BFLOAT16: 8, _T.FLOAT16: 11, _T.FLOAT: 24, _T.DOUBLE: 53}
_INTEGER_RANGES = {
    _T.BOOL: (0, 1),
    **{kind: (0, 2**kind.bitwidth - 1) for kind in (_T.UINT8, _T.UINT16, _T.UINT32, _T.UINT64)},
    **{
        kind: (-(2 ** (kind.bitwidth - 1)), 2 ** (kind.bitwidth - 1) - 1)
        for kind in (_T.INT8, _T.INT16, _T.INT32, _T.INT64)
    },
}


def merge_casts(model: ir.Model) -> bool:
    return rewrite(model, _merge, "Cast")


def _merge(editor: Editor, node: ir.Node) -> None:
    first = producer_of(node.inputs[0], "Cast")
    if first is None or (dtype := editor.facts(first.inputs[0]).dtype) is None:
        return
    source = _T.from_numpy(dtype)
    middle, target = (_T(cast.attributes["to"].as_int()) for cast in (first, node))
    if not _holds(middle, source):
        return
    if target == source:
        is_computed = first.inputs[0] is not None and first.inputs[0].producer() is not None
        if not (is_computed and dtype.name in HALF_TYPES):  # There the second cast rounds.
            editor.replace(node, [first.inputs[0]])
    elif _converts_alike(source, middle, target):
        editor.set_inputs(node, [first.inputs[0]])


def _holds(wide: ir.DataType, narrow: ir.DataType) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if narrow in _SIGNIFICAND_BITS:
        return wide in _SIGNIFICAND_BITS and wide.bitwidth > narrow.bitwidth
    if narrow not in _INTEGER_RANGES:
        return False
    low, high = _INTEGER_RANGES[narrow]
    if wide in _INTEGER_RANGES:
        return _INTEGER_RANGES[wide][0] <= low and high <= _INTEGER_RANGES[wide][1]
    return wide in _SIGNIFICAND_BITS and high <= 2 ** _SIGNIFICAND_BITS[wide]


def _converts_alike(source: ir.DataType, middle: ir.DataType, target: ir.DataType) -> bool:
    """Whether one number gives the same `target` from either type. Out of range, an integer wraps and a float not."""
    if target in _INTEGER_RANGES:
        return (source in _INTEGER_RANGES) == (middle in _INTEGER_RANGES) or _holds(target, source)
    return target in _SIGNIFICAND_BITS
