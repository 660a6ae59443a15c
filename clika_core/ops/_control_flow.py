"""Operators that run subgraphs."""

from clika_core._plugins.operators import Operator
from clika_core.ops._upgrading import Rewrite


def upgrade_scan(rewrite: Rewrite) -> None:
    rewrite.attributes["batched"] = 1


OPERATORS = [Operator("Scan", upgrades={9: upgrade_scan})]
