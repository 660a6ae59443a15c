"""Holds a node against the annotations of its shape rule and its kernel, since a file may put anything anywhere."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from clika_core._ir.nodes import Node
from clika_core._plugins.registry import installed
from clika_core.ops._rules import all_rules

_SCALARS: Mapping[str, tuple[type, ...]] = {"int": (int,), "float": (int, float), "str": (str,)}
_ANNOTATION = re.compile(r"(tuple\[|Sequence\[)?(int|float|str)(, \.\.\.\]|\])?( \| None)?")


def fits(node: Node) -> bool:
    """Whether the required inputs are there, and the attributes have their types. The operator has a rule."""
    required, checks = _expectations(node.operator)
    has_inputs = all(node.input(position) is not None for position in required)
    return has_inputs and all(checks[name](value) for name, value in node.attributes.items() if name in checks)


@functools.cache
def _expectations(operator: str) -> tuple[list[int], dict[str, Callable[[Any], bool]]]:
    rule = all_rules()[operator]
    _, *inputs = inspect.signature(rule.function).parameters.values()
    required = [i for i, p in enumerate(inputs) if p.kind is p.POSITIONAL_OR_KEYWORD and _text(p) == "Fact"]
    checks: dict[str, Callable[[Any], bool]] = {}
    for kernel in (*installed().kernels("cpu").get(operator, ()), rule):
        for name, parameter in kernel.keywords.items():
            if match := _ANNOTATION.fullmatch(_text(parameter)):
                checks[name] = functools.partial(_is_of, _SCALARS[match[2]], bool(match[1]))
    return required, checks


def _text(parameter: inspect.Parameter) -> str:
    """The annotation without the names of modules."""
    text = parameter.annotation
    return re.sub(r"\w+\.(?=\w)", "", text if isinstance(text, str) else inspect.formatannotation(text))


def _is_of(types: tuple[type, ...], is_list: bool, value: Any) -> bool:
    if is_list:
        return isinstance(value, tuple | list) and all(isinstance(item, types) for item in value)
    return isinstance(value, types)
