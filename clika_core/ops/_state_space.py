"""Layers that carry a state along a sequence."""

from clika_core._ir.assumptions import Undecided
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor
from clika_core._ir.windows import Window
from clika_core._plugins.operators import Operator
from clika_core.ops._activations import lower_swish
from clika_core.ops._context import Context, Fact, Inferred, only_floats
from clika_core.ops._convolution import lower_conv
from clika_core.ops._sliding import LARGEST_STEP


def infer_causal_conv_with_state(
    c: Context,
    x: Fact,
    w: Fact,
    bias: Fact | None = None,
    state: Fact | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> Inferred:
    only_floats(x, w, bias, state)
    if x.rank != 3 or w.rank != 3 or activation not in ("none", "silu", "swish") or not 0 < dilation <= LARGEST_STEP:
        raise Undecided
    channels, window = c.fix(x.shape[1]), Window(c.fix(w.shape[2]), dilation=dilation)
    if 0 in (channels, window.size) or not (c.sound or c.try_at_most(1, x.shape[2])):
        raise Undecided
    kept = (x.shape[0], channels, window.span - 1)
    c.require_shape(w, (channels, 1, window.size))
    c.require_shape(bias, [channels])
    c.require_shape(state, kept)
    resolved = {"window": window, "channels": channels, "gated": activation != "none"}
    return Inferred([(x.dtype, x.shape), (x.dtype, kept)], resolved)


def lower_causal_conv_with_state(
    b: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    window: Window,
    channels: int,
    gated: bool,
) -> tuple[Tensor, Tensor]:
    state = state or b.number(0, x.dtype).broadcast((*x.shape[:2], window.span - 1))
    history = b.concatenate([state, x], 2)
    y = lower_conv(b, history, w, bias, windows=(window,), group=channels)
    return lower_swish(b, y) if gated else y, history.cut(2, x.shape[2], window.span - 1)


OPERATORS = [
    Operator(
        "CausalConvWithState", shape=infer_causal_conv_with_state, lower=lower_causal_conv_with_state, fuses_as="kernel"
    )
]
