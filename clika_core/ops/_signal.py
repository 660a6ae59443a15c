"""Fourier transforms and their windows."""

from clika_core._ir.assumptions import Undecided
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, only_floats, result
from clika_core.ops._upgrading import Rewrite


def upgrade_dft(rewrite: Rewrite) -> None:
    rewrite.attributes.setdefault("axis", 1)
    rewrite.move_to_input("axis", 2)


def upgrade_hamming_window(rewrite: Rewrite) -> None:
    rewrite.attributes.update(alpha=25 / 46, beta=21 / 46)


def infer_stft(
    c: Context, x: Fact, step: Fact, window: Fact | None = None, length: Fact | None = None, *, onesided: int = 1
) -> Inferred:
    """Only the usual node. The kernel takes the others, and explains what is wrong with one."""
    only_floats(x, window)
    is_real = x.rank == 2 or x.shape[2:] == (1,)
    if not (is_real or (x.shape[2:] == (2,) and not onesided)) or (length or window) is None:
        raise Undecided
    if window is not None and window.rank != 1:
        raise Undecided
    size, hop = c.fix(c.scalar(length) if length else window.shape[0] if window else 0), c.fix(c.scalar(step))
    if min(size, hop) < 1 or not c.try_at_most(size, x.shape[1]) or (window and not c.try_equal(window.shape[0], size)):
        raise Undecided
    shape = x.shape[0], (x.shape[1] - size) // hop + 1, size // 2 + 1 if onesided else size, 2
    return result(x.dtype, shape, length=size, step=hop)


OPERATORS = [
    Operator("STFT", shape=infer_stft),
    Operator("DFT", upgrades={20: upgrade_dft}),
    Operator("HammingWindow", upgrades={29: upgrade_hamming_window}),
]
