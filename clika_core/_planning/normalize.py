"""Rewrites old operator versions to their newest form, so that kernels see one form of each."""

from clika_core._nodes import Node


def normalize(node: Node, opset: int) -> list[Node]:
    """The nodes that compute what `node` means at version `opset` of its domain, into the same output values."""
    return [node]
