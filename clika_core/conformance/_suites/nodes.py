"""ONNX's node cases: as given, and with weights where a real model would have them."""

from __future__ import annotations

import fnmatch
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
import onnx

from clika_core.conformance._cases import Case
from clika_core.conformance._comparison import Tolerance
from clika_core.conformance._outputs import DataSet, ExpectedOutputs
from clika_core.conformance._suites import draws


def as_given() -> Iterator[Case]:
    for name, operator, check in _sources():
        yield _case(f"node/{name}", operator, check)


def with_constants() -> Iterator[Case]:
    """Each tensor input but the first is an initializer, which is what reaches packers and the fast kernels."""
    for name, operator, given in _sources():
        for number, data in enumerate(given.data_sets):
            if check := _with_constants(given, data):
                yield _case(f"constant/{name}{number or ''}", operator, check)


def _case(name: str, operator: str, check: ExpectedOutputs) -> Case:
    """A case counts as new if clika now asks less of a device for it, since an older list has it as a gap.

    Edition 2 computes half-precision values in float32, and works out a Scan with no steps before the run.
    """
    data = check.data_sets[0]
    types = {str(getattr(value, "dtype", "")) for value in (*data.inputs.values(), *data.outputs)}
    asks_less = bool(types & {"float16", "bfloat16"}) or fnmatch.fnmatch(name, "*/linear_attention_*_length_0*")
    return Case(name, draws.promise_of(operator, check) or check, operator, edition=2 if asks_less else 1)


@functools.cache
def _sources() -> list[tuple[str, str, ExpectedOutputs]]:
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):  # ONNX computes the expected overflows with numpy.
        tests: dict[str, Any] = {test.name.removeprefix("test_"): test for test in load_model_tests(kind="node")}
    sources = []
    for name, test in sorted(tests.items()):
        names = [value.name for value in test.model.graph.input]
        data_sets = [
            DataSet(dict(zip(names, _plain(list(inputs)), strict=True)), _plain(list(outputs)))
            for inputs, outputs in test.data_sets
        ]
        subject = tests.get(name.partition("_expanded")[0], test).model.graph.node[-1]
        operator = f"{subject.domain}.{subject.op_type}".removeprefix(".")
        sources.append((name, operator, ExpectedOutputs(test.model, data_sets, Tolerance(test.rtol, test.atol))))
    return sources


def _plain(value: Any) -> Any:
    """In the form that a run takes and gives."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _with_constants(given: ExpectedOutputs, data: DataSet) -> ExpectedOutputs | None:
    assert isinstance(given.model, onnx.ModelProto)
    constants = [value for value in given.model.graph.input[1:] if value.type.HasField("tensor_type")]
    if not constants:
        return None
    model, inputs = onnx.ModelProto(), dict(data.inputs)
    model.CopyFrom(given.model)
    model.ir_version = max(model.ir_version, 4)  # Before that, every initializer had to be an input too.
    for value in constants:
        model.graph.input.remove(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(value.name), value.name))
    return attrs.evolve(given, model=model, data_sets=[DataSet(inputs, data.outputs)])
