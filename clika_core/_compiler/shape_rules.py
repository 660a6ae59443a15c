"""Applies an operator's shape rule to a node. A file may put anything anywhere, and a custom rule may be wrong."""

from __future__ import annotations

import functools
import inspect
import operator
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from clika_core._errors import ClikaError, invalid
from clika_core._ir.assumptions import ShapeError, Undecided
from clika_core._ir.dims import Dim, Sym, TooComplex
from clika_core._ir.nodes import Node
from clika_core._plugins.kernels import Kernel
from clika_core._plugins.operators import Operator
from clika_core._plugins.registry import installed
from clika_core.ops._catalog import built_in, record_of
from clika_core.ops._context import Context, Fact, Inferred

_SCALARS: Mapping[str, tuple[type, ...]] = {"int": (int,), "float": (int, float), "str": (str,)}
_ANNOTATION = re.compile(r"(tuple\[|Sequence\[)?(int|float|str)(, \.\.\.\]|\])?( \| None)?")


def rule_of(node: Node) -> Kernel | None:
    record = record_of(node)
    return record.rule if record else None


def applies(node: Node) -> bool:
    """Whether the operator has a rule, its required inputs are there, and the attributes have their types."""
    record = record_of(node)
    if record is None or record.rule is None or record.rule.refusal(node):
        return False
    checks = _attribute_checks(record)
    has_inputs = all(node.input(position) is not None for position in _required_inputs(record))
    return has_inputs and all(checks[name](value) for name, value in node.attributes.items() if name in checks)


def infer(node: Node, context: Context, facts: Sequence[Fact | None]) -> Inferred | None:
    """The result of a rule that `applies`, or None if it leaves the node to a kernel."""
    rule = rule_of(node)
    assert rule is not None
    try:
        inferred = rule.bind(node.attributes, len(node.outputs))(context, *facts)
        return inferred if node.custom is None else _validated(inferred)
    except (Undecided, TooComplex):
        return None
    except ShapeError as error:
        raise invalid(f"{node}: {error}") from error
    except ClikaError as error:
        raise ClikaError(error.code, f"{node}: {error.message}") from error
    except MemoryError:
        raise
    except Exception as error:  # In a built-in rule: a required input is missing.
        problem = f"{node}: its shape rule failed: {type(error).__name__}: {error}"
        if node.custom is None or context.sound or not any(context.stages.values()):
            raise invalid(problem) from error
        # Once sizes depend on data, planning takes an error for a wrong guess, and nobody would see this one.
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
        return None


def _validated(inferred: object) -> Inferred:
    if not isinstance(inferred, Inferred):
        raise TypeError(f"it must return result(dtype, shape) or an Inferred, not {type(inferred).__name__}")
    outputs = [(np.dtype(dtype), tuple(map(_validated_size, shape))) for dtype, shape in inferred.outputs]
    return Inferred(outputs, dict(inferred.resolved))


def _validated_size(size: Any) -> Dim:
    if isinstance(size, Sym):
        return size
    if not isinstance(size, int | np.integer) or size < 0:
        raise ValueError(f"a size must be a whole number from 0 up, or be computed from sizes, found {size!r}")
    return operator.index(size)


@functools.lru_cache(1024)
def _required_inputs(record: Operator) -> list[int]:
    assert record.shape is not None
    inputs = list(inspect.signature(record.shape).parameters.values())[1:]
    return [i for i, p in enumerate(inputs) if p.kind is p.POSITIONAL_OR_KEYWORD and _text(p) == "Fact"]


@functools.lru_cache(1024)
def _attribute_checks(record: Operator) -> dict[str, Callable[[Any], bool]]:
    """A built-in rule may pass attributes on unseen, so the annotations of its numpy kernel count too."""
    assert record.rule is not None
    kernels = installed().kernels("cpu").get(record.name, ()) if record.name in built_in() else ()
    checks: dict[str, Callable[[Any], bool]] = {}
    for kernel in (*(kernel for kernel in kernels if kernel.family == "numpy"), record.rule):
        for name, parameter in kernel.keywords.items():
            if match := _ANNOTATION.fullmatch(_text(parameter)):
                checks[name] = functools.partial(_is_of, _SCALARS[match[2]], bool(match[1]))
    return checks


def _text(parameter: inspect.Parameter) -> str:
    """The annotation without the names of modules."""
    text = parameter.annotation
    return re.sub(r"\w+\.(?=\w)", "", text if isinstance(text, str) else inspect.formatannotation(text))


def _is_of(types: tuple[type, ...], is_list: bool, value: Any) -> bool:
    if is_list:
        return isinstance(value, tuple | list) and all(isinstance(item, types) for item in value)
    return isinstance(value, types)
