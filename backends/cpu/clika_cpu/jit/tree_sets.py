"""Turns a forest's tests for equality into tests for membership in a set of categories.

Converters spell a categorical split as a chain of equalities, each with a copy of the same subtree. A chain becomes one
test, so a walk is as short as the tree that was trained.
"""

from __future__ import annotations

import attrs
import numpy as np

from clika_core.backend import Array
from clika_cpu.kernels.ml.forest import Forest, Mode

SET_MODES = (Mode.BRANCH_EQ, Mode.BRANCH_NEQ, Mode.BRANCH_MEMBER)


def with_sets(forest: Forest) -> Forest:
    """The same function, in which every test of `SET_MODES` is BRANCH_MEMBER. Branches may be left unreachable."""
    is_set = np.isin(forest.mode, SET_MODES)
    if not is_set.any():
        return forest
    is_negated = forest.mode == Mode.BRANCH_NEQ
    inside = np.where(is_negated, forest.false_child, forest.true_child)
    outside = np.where(is_negated, forest.true_child, forest.false_child)
    takes_missing = forest.missing_goes_true.astype(bool) != is_negated
    singles = np.flatnonzero(is_set & (forest.mode != Mode.BRANCH_MEMBER) & ~np.isnan(forest.threshold))
    sets: dict[int, set[float]] = {branch: set() for branch in np.flatnonzero(is_set).tolist()}
    for branch, value in (*zip(singles, forest.threshold[singles], strict=True), *forest.members.view((float, 2))):
        sets[int(branch)].add(float(value))

    kinds, waiting, seen = _subtree_kinds(forest), forest.roots.tolist(), set()
    while waiting:
        if (head := waiting.pop()) < 0 or head in seen:
            continue
        seen.add(head)
        while head in sets and (follower := outside[head]) in sets:
            if forest.feature[follower] != forest.feature[head] or kinds[inside[follower]] != kinds[inside[head]]:
                break
            sets[head] |= sets[follower]
            takes_missing[head] |= takes_missing[follower]
            outside[head] = outside[follower]
        waiting += [int(inside[head]), int(outside[head])]

    members = [complex(branch, value) for branch in seen & sets.keys() for value in sets[branch]]
    return attrs.evolve(
        forest,
        mode=np.where(is_set, Mode.BRANCH_MEMBER, forest.mode).astype(np.uint8),
        true_child=inside,
        false_child=outside,
        missing_goes_true=takes_missing,
        members=np.array(members, np.complex128),
    )


def _subtree_kinds(forest: Forest) -> Array:
    """By link, a number that is the same only for subtrees that compute the same."""
    branches = len(forest.feature)
    leaves = np.unique(forest.leaf_weights, axis=0, return_inverse=True)[1].ravel()
    kinds = np.concatenate([np.full(branches, -1), leaves[::-1]])
    own_set = np.where(forest.mode == Mode.BRANCH_MEMBER, np.arange(branches), -1)
    tests = np.column_stack([forest.feature, forest.mode, forest.threshold, forest.missing_goes_true, own_set])
    left = np.arange(branches)
    while left.size:
        children = np.column_stack([kinds[forest.true_child[left]], kinds[forest.false_child[left]]])
        is_ready = (children >= 0).all(1)
        described = np.hstack([tests[left[is_ready]], children[is_ready]])
        kinds[left[is_ready]] = kinds.max() + 1 + np.unique(described, axis=0, return_inverse=True)[1].ravel()
        left = left[~is_ready]
    return kinds
