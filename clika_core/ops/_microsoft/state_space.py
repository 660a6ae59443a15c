"""The causal convolution of hybrid language models."""

from clika_core.ops._microsoft import DOMAIN
from clika_core.ops._upgrading import Rewrite, replaced


def upgrade_causal_conv(rewrite: Rewrite) -> None:
    """The usual form is ONNX's own operator. The others stay for the kernel."""
    attributes = rewrite.attributes
    if attributes.get("ndim", 1) == 1 and attributes.keys() <= {"activation", "dilation", "ndim"}:
        attributes.pop("ndim", None)
        rewrite.become("CausalConvWithState", *rewrite.node.inputs)


OPERATORS = replaced({"CausalConvWithState": upgrade_causal_conv}, DOMAIN)
