"""Einsum. A label is a letter, or for an axis under an ellipsis its distance from the ellipsis's end."""

import re
from collections import Counter

from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim
from clika_core.ops._context import Context, Fact, Inferred, common_type, result, rule

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@rule("Einsum")
def einsum(c: Context, *operands: Fact, equation: str) -> Inferred:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(operands):
        raise Undecided
    terms = [_labels(text, x.rank) for text, x in zip(texts, operands, strict=True)]
    sizes = _sizes(c, terms, operands)
    if not arrow:
        right = "..." + "".join(sorted(x for x, count in Counter(left).items() if count == 1 and x.isalpha()))
    hidden = sum(label.isdigit() for label in sizes) if "..." in right else 0
    output = _labels(right, hidden + sum(map(str.isalpha, right)))
    if len(set(output)) < len(output) or not sizes.keys() >= set(output):
        raise Undecided
    return result(common_type(*operands), [sizes[label] for label in output], terms=tuple(terms), output=output)


def _labels(text: str, rank: int) -> tuple[str, ...]:
    if (match := _TERM.fullmatch(text)) is None:
        raise Undecided
    before, ellipsis, after = match.groups()
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise Undecided
    return *before, *map(str, range(hidden, 0, -1)), *after


def _sizes(c: Context, terms: list[tuple[str, ...]], operands: tuple[Fact, ...]) -> dict[str, Dim]:
    """Between operands a size of 1 broadcasts; along a diagonal it does not."""
    sizes: dict[str, Dim] = {}
    for term, x in zip(terms, operands, strict=True):
        own: dict[str, Dim] = {}
        for label, size in zip(term, x.shape, strict=True):
            own[label] = c.require_equal(own.get(label, size), size, f"the sizes of the axes {label!r}")
        for label, size in own.items():
            (sizes[label],) = c.broadcast([sizes.get(label, 1)], [size])
    return sizes
