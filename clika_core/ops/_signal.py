"""Fourier transforms and their windows."""

from clika_core._plugins.operators import Operator
from clika_core.ops._upgrading import Rewrite


def upgrade_dft(rewrite: Rewrite) -> None:
    rewrite.attributes.setdefault("axis", 1)
    rewrite.move_to_input("axis", 2)


def upgrade_hamming_window(rewrite: Rewrite) -> None:
    rewrite.attributes.update(alpha=25 / 46, beta=21 / 46)


OPERATORS = [
    Operator("DFT", upgrades={20: upgrade_dft}),
    Operator("HammingWindow", upgrades={29: upgrade_hamming_window}),
]
