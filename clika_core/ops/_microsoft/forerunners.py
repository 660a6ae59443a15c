"""Operators that ONNX adopted later, and small fusions. Each becomes standard ones."""

from clika_core.ops._microsoft import DOMAIN
from clika_core.ops._upgrading import Rewrite, ints, rename_interpolation, replaced

_INT64 = 7  # ONNX's code for the type


def upgrade_domain(rewrite: Rewrite) -> None:
    rename_interpolation(rewrite)
    rewrite.become(rewrite.node.op_type, *rewrite.node.inputs)


def upgrade_sample_op(rewrite: Rewrite) -> None:
    rewrite.become("Identity", rewrite.input(0))


def upgrade_gather_nd(rewrite: Rewrite) -> None:
    rewrite.become("GatherND", rewrite.input(0), rewrite.compute("Cast", rewrite.input(1), to=_INT64))


def upgrade_expand_dims(rewrite: Rewrite) -> None:
    axes = rewrite.compute("Reshape", rewrite.compute("Cast", rewrite.input(1), to=_INT64), ints(1))
    rewrite.become("Unsqueeze", rewrite.input(0), axes)


def upgrade_pad(rewrite: Rewrite) -> None:
    """The amounts may be a matrix of one row."""
    pads = rewrite.compute("Reshape", rewrite.input(1), ints(-1))
    rewrite.become("Pad", rewrite.input(0), pads, *rewrite.node.inputs[2:])


def upgrade_range(rewrite: Rewrite) -> None:
    bounds = rewrite.input(0), rewrite.input(1), rewrite.node.input(2) or rewrite.like_data(1)
    rewrite.become("Range", *(rewrite.compute("Reshape", bound, ints()) for bound in bounds))


def upgrade_unique(rewrite: Rewrite) -> None:
    rewrite.node.outputs.insert(1, None)  # ONNX's second output tells where each value first occurs.
    rewrite.become("Unique", rewrite.input(0), sorted=0)


def upgrade_bias_add(rewrite: Rewrite) -> None:
    rewrite.become("Add", rewrite.compute("Add", rewrite.input(0), rewrite.input(1)), rewrite.input(2))


def upgrade_bias_split_gelu(rewrite: Rewrite) -> None:
    x = rewrite.compute("Add", rewrite.input(0), rewrite.input(1))
    width = rewrite.compute("Shape", x, start=-1)
    middle = rewrite.compute("Div", width, ints(2))
    value, gate = (rewrite.compute("Slice", x, *bounds, ints(-1)) for bounds in ((ints(0), middle), (middle, width)))
    rewrite.become("Mul", value, rewrite.compute("Gelu", gate))


def upgrade_gemm_fast_gelu(rewrite: Rewrite) -> None:
    y, bias = rewrite.compute("MatMul", rewrite.input(0), rewrite.input(1)), rewrite.node.input(2)
    rewrite.become("Gelu", rewrite.compute("Add", y, bias) if bias else y, approximate="tanh")


OPERATORS = replaced(
    {
        "Trilu": upgrade_domain,
        "GridSample": upgrade_domain,
        "SampleOp": upgrade_sample_op,
        "GatherND": upgrade_gather_nd,
        "ExpandDims": upgrade_expand_dims,
        "Pad": upgrade_pad,
        "Range": upgrade_range,
        "Unique": upgrade_unique,
        "BiasAdd": upgrade_bias_add,
        "BiasSplitGelu": upgrade_bias_split_gelu,
        "GemmFastGelu": upgrade_gemm_fast_gelu,
    },
    DOMAIN,
)
