"""Operators on images in other layouts. Those with the channels last become standard ones between transposes."""

from clika_core._errors import unsupported
from clika_core._ir.nodes import Value
from clika_core.ops._microsoft import DOMAIN
from clika_core.ops._upgrading import Rewrite, ints, replaced

_BLOCKED_OPERATORS = "AveragePool Conv GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput Upsample"


def _rank(rewrite: Rewrite, weights: Value | None = None) -> int | None:
    """The rank of the node's images, if the node tells it."""
    if kernel_shape := rewrite.attributes.get("kernel_shape"):
        return 2 + len(kernel_shape)
    return None if weights is None or weights.constant is None else weights.constant.ndim


def _channels_first(rewrite: Rewrite, x: Value, rank: int | None) -> Value:
    if rank is None:
        return rewrite.compute("Einsum", x, equation="n...c->nc...")
    return rewrite.compute("Transpose", x, perm=(0, rank - 1, *range(1, rank - 1)))


def _transpose_around(rewrite: Rewrite, rank: int | None) -> None:
    rewrite.set_input(0, _channels_first(rewrite, rewrite.input(0), rank))
    if rank is None:
        rewrite.finish_output(0, "Einsum", equation="nc...->n...c")
    else:
        rewrite.finish_output(0, "Transpose", perm=(0, *range(2, rank), 1))


def upgrade_max_pool(rewrite: Rewrite) -> None:
    _transpose_around(rewrite, _rank(rewrite))
    rewrite.become("MaxPool", rewrite.input(0))


def upgrade_qlinear_conv(rewrite: Rewrite) -> None:
    if rewrite.attributes.pop("channels_last", 0):
        _transpose_around(rewrite, _rank(rewrite, rewrite.input(3)))
    rewrite.become("QLinearConv", *rewrite.node.inputs)


def upgrade_conv(rewrite: Rewrite) -> None:
    """Only here do the weights have their channels last too."""
    rank = _rank(rewrite, rewrite.input(1))
    _transpose_around(rewrite, rank)
    rewrite.set_input(1, _channels_first(rewrite, rewrite.input(1), rank))
    rewrite.become("Conv", *rewrite.node.inputs)


def upgrade_fused_conv(rewrite: Rewrite) -> None:
    rank = _rank(rewrite, rewrite.input(1))
    _transpose_around(rewrite, rank)
    if residual := rewrite.node.input(3):
        rewrite.set_input(3, _channels_first(rewrite, residual, rank))
    rewrite.node.op_type = "FusedConv"


def upgrade_group_norm(rewrite: Rewrite) -> None:
    gamma, beta = (rewrite.compute("CastLike", rewrite.input(index), rewrite.input(0)) for index in (1, 2))
    if rewrite.attributes.pop("channels_last", 1):
        _transpose_around(rewrite, 4)
    settings = {"num_groups": rewrite.take("groups"), "epsilon": rewrite.attributes.pop("epsilon", 1e-5)}
    normed = rewrite.compute("GroupNormalization", rewrite.input(0), gamma, beta, **settings)
    rewrite.become("Swish" if rewrite.take("activation") else "Identity", normed)


def upgrade_skip_group_norm(rewrite: Rewrite) -> None:
    """The skip is an image, or one pixel for each image. The sum is the second output."""
    if not rewrite.attributes.get("channels_last", 1):
        raise unsupported(f"{rewrite.node} is defined only with channels_last=1")
    x, bias = rewrite.input(0), rewrite.node.input(4)
    pixels = rewrite.compute("Concat", ints(0, -1), rewrite.compute("Shape", x, start=-1), axis=0)
    total = rewrite.compute("Add", *(rewrite.compute("Reshape", image, pixels) for image in (x, rewrite.input(3))))
    total = rewrite.compute(
        "Reshape", rewrite.compute("Add", total, bias) if bias else total, rewrite.compute("Shape", x)
    )
    if len(rewrite.node.outputs) > 1:
        rewrite.before[-1].outputs[0] = total = rewrite.node.outputs.pop() or total
    rewrite.set_input(0, total)
    upgrade_group_norm(rewrite)


def refuse_blocked_layout(rewrite: Rewrite) -> None:
    raise unsupported(
        f"{rewrite.node}: ONNX Runtime saved this model in its com.microsoft.nchwc layout, which depends on the "
        "processor. Use the original model, or save it again with graph_optimization_level set to "
        "ORT_ENABLE_EXTENDED or lower"
    )


OPERATORS = [
    *replaced(
        {
            "NhwcMaxPool": upgrade_max_pool,
            "QLinearConv": upgrade_qlinear_conv,
            "NhwcConv": upgrade_conv,
            "NhwcFusedConv": upgrade_fused_conv,
            "GroupNorm": upgrade_group_norm,
            "SkipGroupNorm": upgrade_skip_group_norm,
        },
        DOMAIN,
    ),
    *replaced(dict.fromkeys(_BLOCKED_OPERATORS.split(), refuse_blocked_layout), f"{DOMAIN}.nchwc"),
]
