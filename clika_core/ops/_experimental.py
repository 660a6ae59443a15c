"""Operators that early Core ML, CNTK and PyTorch exports hold, and ONNX has dropped. Each becomes standard ones."""

import numpy as np

from clika_core._errors import invalid
from clika_core._ir.nodes import Value
from clika_core.ops._upgrading import Rewrite, ints, replaced

_END = np.iinfo(np.int64).max


def _scaled(rewrite: Rewrite, x: Value, name: str) -> Value:
    return rewrite.compute("Mul", x, rewrite.like_data(rewrite.attributes.pop(name, 1.0)))


def upgrade_scale(rewrite: Rewrite) -> None:
    rewrite.become("Identity", _scaled(rewrite, rewrite.input(0), "scale"))


def upgrade_affine(rewrite: Rewrite) -> None:
    offset = rewrite.like_data(rewrite.attributes.pop("beta", 0.0))
    rewrite.become("Add", _scaled(rewrite, rewrite.input(0), "alpha"), offset)


def upgrade_image_scaler(rewrite: Rewrite) -> None:
    bias = np.array(rewrite.attributes.pop("bias", 0), np.float32).reshape(-1, 1, 1)
    offsets = rewrite.compute("CastLike", Value.of(bias), rewrite.input(0))
    rewrite.become("Add", _scaled(rewrite, rewrite.input(0), "scale"), offsets)


def upgrade_scaled_activation(rewrite: Rewrite) -> None:
    function = "Tanh" if rewrite.node.op_type == "ScaledTanh" else "Softplus"
    activated = rewrite.compute(function, _scaled(rewrite, rewrite.input(0), "beta"))
    rewrite.become("Identity", _scaled(rewrite, activated, "alpha"))


def upgrade_crop(rewrite: Rewrite) -> None:
    border, size = rewrite.take("border"), rewrite.attributes.pop("scale", ())
    if len(border) != 4 or len(size) not in (0, 2) or min(*border, *size) < 0:
        found = f"{list(border)} and {list(size)}"
        raise invalid(f"{rewrite.node}: border must be 4 counts of pixels and scale 2, found {found}")
    left, top, right, bottom = border
    ends = ints(top + size[0], left + size[1]) if size else ints(-bottom or _END, -right or _END)
    rewrite.become("Slice", rewrite.input(0), ints(top, left), ends, ints(2, 3))


def upgrade_dynamic_slice(rewrite: Rewrite) -> None:
    rewrite.become("Slice", *rewrite.node.inputs)


def upgrade_copy(rewrite: Rewrite) -> None:
    """ONNX Runtime puts these between the devices of a model that it saves."""
    rewrite.become("Identity", rewrite.input(0))


OPERATORS = replaced(
    {
        "Scale": upgrade_scale,
        "Affine": upgrade_affine,
        "ImageScaler": upgrade_image_scaler,
        "ScaledTanh": upgrade_scaled_activation,
        "ParametricSoftplus": upgrade_scaled_activation,
        "Crop": upgrade_crop,
        "DynamicSlice": upgrade_dynamic_slice,
        "MemcpyFromHost": upgrade_copy,
        "MemcpyToHost": upgrade_copy,
    }
)
