"""Small valid models with their inputs, for the fuzzer to spoil."""

import attrs
import numpy as np
import onnx
from jit.test_special_steps import CASES as SPECIAL_CASES
from support.differential.graphs import RandomGraph
from support.jit.families import FAMILIES
from support.jit.operators import OPERATOR_CASES
from support.jit.transformers import TRANSFORMER_CASES

from clika_core.conformance._outputs import ExpectedOutputs
from clika_core.conformance._suites import nodes

MAX_BYTES = 32 << 10
MAX_NODES = 24
SMALL = {"B": 2, "N": 5, "M": 3, "H": 9, "W": 7}


@attrs.frozen
class Seed:
    model: bytes
    feeds: dict


def _is_small(model, feeds):
    size = model.ByteSize() + sum(x.nbytes for x in feeds.values() if isinstance(x, np.ndarray))
    return size <= MAX_BYTES and len(model.graph.node) <= MAX_NODES


def _small(pairs):
    return [Seed(model.SerializeToString(), feeds) for model, feeds in pairs if _is_small(model, feeds)]


def kernel_seeds():
    """Cases of each kind of generated kernel, with fixed and with dynamic shapes."""
    cases = [case for family in FAMILIES.values() for case in family]
    cases += [*OPERATOR_CASES, *TRANSFORMER_CASES, *SPECIAL_CASES]
    dynamic = [(case.model(True), {n: x.array(n, SMALL) for n, x in case.inputs.items()}) for case in cases]
    return _small(dynamic + [(case.model(False), next(case.feeds(False))) for case in cases])


def random_seeds(count=300):
    graphs = (RandomGraph.from_seed(seed) for seed in range(count))
    return _small((graph.model(), graph.feeds(0)) for graph in graphs if graph.calls)


def node_seeds():
    """ONNX's own cases, which reach every standard operator."""
    checks = (case.check for case in (*nodes.as_given(), *nodes.with_constants()))
    usable = (check for check in checks if isinstance(check, ExpectedOutputs))
    return _small((c.model, dict(c.data_sets[0].inputs)) for c in usable if isinstance(c.model, onnx.ModelProto))
