"""Operators of object detectors."""

from clika_core._plugins.operators import Operator
from clika_core.ops._upgrading import Rewrite


def upgrade_roi_align(rewrite: Rewrite) -> None:
    rewrite.attributes.setdefault("coordinate_transformation_mode", "output_half_pixel")


OPERATORS = [Operator("RoiAlign", upgrades={16: upgrade_roi_align})]
