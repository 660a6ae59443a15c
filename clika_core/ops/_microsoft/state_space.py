"""The causal convolution of hybrid language models."""

from clika_core.ops._microsoft import DOMAIN
from clika_core.ops._upgrading import Rewrite, replaced


def upgrade_causal_conv(rewrite: Rewrite) -> None:
    """The usual form is ONNX's own operator. The others stay for the kernel."""
    attributes = rewrite.attributes
    rare = attributes.keys() - {"activation", "dilation", "ndim"}
    if attributes.get("ndim", 1) == 1 and not any(attributes[name] for name in rare):
        for name in ("ndim", *rare):
            attributes.pop(name, None)
        rewrite.become("CausalConvWithState", *rewrite.node.inputs)


OPERATORS = replaced({"CausalConvWithState": upgrade_causal_conv}, DOMAIN)
