"""Cases from the field: each is a kind of fault that a public runtime or optimizer has had.

The expected values are plain numpy that follows the operators' specification; no runtime produced them.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from clika_core._types import Array
from clika_core.conformance._cases import Case, DataSet, ExpectedOutputs
from clika_core.conformance._comparison import Tolerance
from clika_core.conformance._suites.field import operators, rewrites  # noqa: F401 (importing registers their cases)
from clika_core.conformance._suites.field.building import BUILDERS

TOLERANCE = Tolerance(relative=1e-3, absolute=1e-5)


def cases() -> Iterator[Case]:
    for name, build in BUILDERS.items():
        # Seeding by name keeps a case's data the same when other cases come and go.
        model, pairs = build(np.random.default_rng(zlib.crc32(name.encode())))
        data_sets = [
            DataSet(_typed(model.graph.input, inputs), list(_typed(model.graph.output, outputs).values()))
            for inputs, outputs in pairs
        ]
        yield Case(f"field/{name}", ExpectedOutputs(model, data_sets, TOLERANCE))


def _typed(declared: Sequence[onnx.ValueInfoProto], values: Sequence[Any]) -> dict[str, Array]:
    """A data set may leave out the last inputs, if they have defaults."""
    return {
        info.name: np.asarray(value).astype(onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type))
        for info, value in zip(declared, values, strict=False)
    }
