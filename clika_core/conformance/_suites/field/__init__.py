"""Cases from the field: each is a kind of fault that a public runtime or optimizer has had.

The expected values are plain numpy that follows the operators' specification; no runtime produced them.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.random import Generator

from clika_core._errors import ClikaError, Status
from clika_core._types import Array
from clika_core.conformance._cases import Case, Settings
from clika_core.conformance._comparison import Mismatch, Tolerance
from clika_core.conformance._outputs import DataSet, ExpectedOutputs
from clika_core.conformance._suites.field import (  # noqa: F401 (importing registers their cases)
    converted,
    extremes,
    operators,
    rewrites,
    untidy,
)
from clika_core.conformance._suites.field.building import BUILDERS, TOLERANCE, VARIANTS_BUILDERS, Example


def cases() -> Iterator[Case]:
    for name, build in BUILDERS.items():
        yield Case(f"field/{name}", _expected_outputs(build(_generator(name)), TOLERANCE))
    for name in VARIANTS_BUILDERS:
        yield Case(f"field/{name}", functools.partial(_check_variants, name), edition=2)


def variants_of(name: str) -> Iterator[tuple[str, ExpectedOutputs]]:
    build, tolerance = VARIANTS_BUILDERS[name]
    return ((label, _expected_outputs(example, tolerance)) for label, example in build(_generator(name)))


def _check_variants(name: str, settings: Settings) -> None:
    """A variant that the device lacks must not hide one that it gets wrong, so refusals are raised last."""
    refusals = []
    for label, check in variants_of(name):
        try:
            check(settings)
        except Mismatch as mismatch:
            raise Mismatch(f"{label}: {mismatch}") from mismatch
        except ClikaError as error:
            refusals.append((label, error))
    if refusals:
        label, worst = min(refusals, key=lambda refusal: refusal[1].code is Status.UNIMPLEMENTED)
        raise ClikaError(worst.code, f"{label}: {worst.message}") from worst.__cause__


def _generator(name: str) -> Generator:
    """Seeding by name keeps a case's data the same when other cases come and go."""
    return np.random.default_rng(zlib.crc32(name.encode()))


def _expected_outputs(example: Example, tolerance: Tolerance) -> ExpectedOutputs:
    model, pairs = example
    data_sets = [
        DataSet(_typed(model.graph.input, inputs), list(_typed(model.graph.output, outputs).values()))
        for inputs, outputs in pairs
    ]
    return ExpectedOutputs(model, data_sets, tolerance)


def _typed(declared: Sequence[onnx.ValueInfoProto], values: Sequence[Any]) -> dict[str, Array]:
    """A data set may leave out the last inputs, if they have defaults."""
    return {
        info.name: np.asarray(value).astype(onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type))
        for info, value in zip(declared, values, strict=False)
    }
