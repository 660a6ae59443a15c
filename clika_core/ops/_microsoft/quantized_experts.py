"""Mixtures of experts whose weights have a few bits."""

from clika_core._plugins.operators import Operator
from clika_core.ops._microsoft import DOMAIN
from clika_core.ops._microsoft.experts import infer_mixture

OPERATORS = [Operator("QMoE", DOMAIN, shape=infer_mixture)]
