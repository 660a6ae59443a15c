"""The three tree operators as one set of flat arrays, and the walk that turns rows into raw scores."""

import enum
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import checked_shape, require_choice
from clika_cpu.kernels.refusals import require_within

Attributes = Mapping[str, Any]

# Rows are walked in batches whose gathered leaf weights have about this many elements, to stay in cache.
BATCH_ELEMENTS = 1 << 18


class Mode(enum.IntEnum):
    """The test `feature <mode> threshold` that sends a row to the true child, numbered as in TreeEnsemble."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6


class Aggregate(enum.IntEnum):
    """How the leaves that a row reaches are combined, numbered as in TreeEnsemble."""

    AVERAGE = 0
    SUM = 1
    MIN = 2
    MAX = 3


LEAF = -1
COMPARISONS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
# By aggregate: the reduction, and the weight of a leaf for a target that it casts no vote for.
REDUCTIONS: dict[Aggregate, tuple[np.ufunc, float]] = {
    Aggregate.AVERAGE: (np.add, 0.0),
    Aggregate.SUM: (np.add, 0.0),
    Aggregate.MIN: (np.minimum, np.inf),
    Aggregate.MAX: (np.maximum, -np.inf),
}


@attrs.frozen(eq=False, kw_only=True)
class Forest:
    """Trees without cycles, with every index in range.

    A link (a root or a child) that is not negative is the position of a branch in the arrays from `feature` to
    `missing_goes_true`. A negative link is `~row` of `leaf_weights`.
    """

    roots: Array
    feature: Array
    threshold: Array
    mode: Array
    true_child: Array
    false_child: Array
    #: Where a NaN goes, whatever the mode.
    missing_goes_true: Array
    #: [leaves, targets].
    leaf_weights: Array
    aggregate: Aggregate
    #: The sets of the BRANCH_MEMBER branches, as complex numbers `branch + value * 1j`.
    members: Array = attrs.Factory(lambda: np.empty(0, np.complex128))
    #: The most branches on any path.
    depth: int = attrs.field(init=False)
    #: The fewest columns that an input may have.
    feature_count: int = attrs.field(init=False)

    @depth.default
    def _longest_path(self) -> int:
        children = np.stack([self.true_child, self.false_child], axis=1)
        parents_left = np.bincount(children[children >= 0], minlength=len(children))
        level, depth = np.flatnonzero(parents_left == 0), 0
        while level.size:
            below = children[level]
            below, links = np.unique(below[below >= 0], return_counts=True)
            parents_left[below] -= links
            level, depth = below[parents_left[below] == 0], depth + 1
        if parents_left.any():
            raise invalid("a tree has a cycle: one of its nodes is its own descendant")
        return depth

    @feature_count.default
    def _columns_read(self) -> int:
        return int(self.feature.max(initial=-1)) + 1

    def scores(self, rows: Array) -> Array:
        """The aggregated leaf weights [rows, targets] of a matrix, before base values and the post-transform."""
        if rows.shape[1] < self.feature_count:
            raise invalid(f"the trees read {self.feature_count} features, but the input has {rows.shape[1]}")
        reduction, no_vote = REDUCTIONS[self.aggregate]
        scores = np.empty((len(rows), self.leaf_weights.shape[1]))
        step = max(1, BATCH_ELEMENTS // max(1, len(self.roots) * scores.shape[1]))
        for start in range(0, len(rows), step):
            weights = self.leaf_weights.take(self._leaves(rows[start : start + step]), axis=0)
            scores[start : start + step] = reduction.reduce(weights, axis=0, dtype=np.float64, initial=no_vote)
        if self.aggregate is Aggregate.AVERAGE:
            return scores / max(1, len(self.roots))
        return np.where(scores == no_vote, 0.0, scores) if no_vote else scores

    def _leaves(self, rows: Array) -> Array:
        """The leaf that each row reaches in each tree, [trees, rows]."""
        count, width = rows.shape
        elements = rows.ravel()
        links = np.repeat(self.roots, count)
        row_starts = np.tile(np.arange(count) * width, len(self.roots))
        walking = np.flatnonzero(links >= 0)
        while walking.size:
            branches = links[walking]
            goes_true = self._test(branches, elements[row_starts[walking] + self.feature[branches]])
            links[walking] = reached = np.where(goes_true, self.true_child[branches], self.false_child[branches])
            walking = walking[reached >= 0]
        return ~links.reshape(len(self.roots), count)

    def _test(self, branches: Array, values: Array) -> Array:
        modes, thresholds = self.mode[branches], self.threshold[branches]
        passed = np.zeros(len(branches), bool)
        for mode in range(modes.min(), modes.max() + 1):
            if mode == Mode.BRANCH_MEMBER:
                outcome = np.isin(_member_keys(branches, values), self.members)
            else:
                outcome = COMPARISONS[mode](values, thresholds)
            passed |= outcome & (modes == mode)
        missing = np.isnan(values)
        passed[missing] = self.missing_goes_true[branches[missing]]
        return passed


def parse_forest(op_type: str, attributes: Attributes) -> Forest:
    """The trees of a TreeEnsemble, TreeEnsembleClassifier or TreeEnsembleRegressor node."""
    if op_type == "TreeEnsemble":
        return _from_positions(attributes)
    if op_type == "TreeEnsembleRegressor":
        return _from_ids(attributes, "target", attributes.get("n_targets", 1))
    classes = attributes.get("classlabels_strings") or attributes.get("classlabels_int64s", ())
    return _from_ids(attributes, "class", len(classes))


def reals(attributes: Attributes, name: str) -> Array:
    """An attribute that is a list of floats or a tensor, under its own name or with `_as_tensor` appended."""
    value = attributes.get(f"{name}_as_tensor", attributes.get(name, ()))
    return np.asarray(value, np.float64 if getattr(value, "dtype", None) == np.float64 else np.float32).ravel()


def _from_positions(attributes: Attributes) -> Forest:
    """TreeEnsemble lists branches and leaves apart, and links them by position."""
    modes = _within(np.ravel(attributes["nodes_modes"]), len(Mode), "nodes_modes")
    branches = _columns(attributes, "nodes", len(modes), "featureids truenodeids falsenodeids trueleafs falseleafs")
    weights = reals(attributes, "leaf_weights")
    targets = _columns(attributes, "leaf", len(weights), "targetids")["targetids"]
    code = attributes.get("aggregate_function", Aggregate.SUM)
    aggregate = Aggregate(int(_within(np.array(code), len(Aggregate), "aggregate_function")))

    def children(side: str) -> Array:
        positions, is_leaf = branches[f"{side}nodeids"], branches[f"{side}leafs"] != 0
        _within(positions[is_leaf], len(weights), f"nodes_{side}nodeids of leaves")
        _within(positions[~is_leaf], len(modes), f"nodes_{side}nodeids")
        return np.where(is_leaf, ~positions, positions).astype(np.int32)

    table_shape = len(weights), attributes.get("n_targets", 1)
    return Forest(
        roots=_within(np.array(attributes["tree_roots"], np.int64), len(modes), "tree_roots"),
        feature=_features(branches["featureids"]),
        threshold=_sized(reals(attributes, "nodes_splits"), len(modes), "nodes_splits"),
        mode=modes.astype(np.uint8),
        true_child=children("true"),
        false_child=children("false"),
        missing_goes_true=_missing_goes_true(attributes, len(modes)),
        leaf_weights=_leaf_table(table_shape, np.arange(len(weights)), targets, weights, aggregate),
        aggregate=aggregate,
        members=_members(reals(attributes, "membership_values"), np.flatnonzero(modes == Mode.BRANCH_MEMBER)),
    )


def _from_ids(attributes: Attributes, vote_prefix: str, target_count: int) -> Forest:
    """The classifier and the regressor list branches and leaves together, and link them by tree and node id."""
    modes = _named_modes(attributes.get("nodes_modes", ()))
    nodes = _columns(attributes, "nodes", len(modes), "treeids nodeids featureids truenodeids falsenodeids")
    weights = reals(attributes, f"{vote_prefix}_weights")
    votes = _columns(attributes, vote_prefix, len(weights), "treeids nodeids ids")
    name = attributes.get("aggregate_function", "SUM")
    require_choice("aggregate_function", name, Aggregate.__members__)

    is_branch = modes != LEAF
    links = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch)).astype(np.int32)
    directory = _NodeDirectory(nodes["treeids"], nodes["nodeids"])
    true_child, false_child = (
        directory.find(nodes["treeids"][is_branch], nodes[side][is_branch]) for side in ("truenodeids", "falsenodeids")
    )
    voters = links[directory.find(votes["treeids"], votes["nodeids"])]
    counted = voters < 0  # old exporters also attach votes to branches, where no row ends
    table_shape = int((~is_branch).sum()), target_count
    return Forest(
        roots=links[_roots(nodes["treeids"], np.concatenate([true_child, false_child]))],
        feature=_features(nodes["featureids"][is_branch]),
        threshold=_sized(reals(attributes, "nodes_values"), len(modes), "nodes_values")[is_branch],
        mode=modes[is_branch].astype(np.uint8),
        true_child=links[true_child],
        false_child=links[false_child],
        missing_goes_true=_missing_goes_true(attributes, len(modes))[is_branch],
        leaf_weights=_leaf_table(
            table_shape, ~voters[counted], votes["ids"][counted], weights[counted], Aggregate[name]
        ),
        aggregate=Aggregate[name],
    )


class _NodeDirectory:
    """Finds nodes by tree id and node id."""

    def __init__(self, trees: Array, nodes: Array) -> None:
        self._keys, self._positions = np.unique(self._key(trees, nodes), return_index=True)
        if len(self._keys) != len(nodes):
            raise invalid("a node id appears twice in one tree")

    def find(self, trees: Array, nodes: Array) -> Array:
        keys = self._key(trees, nodes)
        slots = np.searchsorted(self._keys, keys)
        if (absent := np.flatnonzero(np.append(self._keys, -1)[slots] != keys)).size:
            raise invalid(f"tree {trees[absent[0]]} refers to node {nodes[absent[0]]}, which it does not have")
        return self._positions[slots]

    @staticmethod
    def _key(trees: Array, nodes: Array) -> Array:
        return _within(trees, 2**31, "tree ids").astype(np.int64) << 31 | _within(nodes, 2**31, "node ids")


def _roots(trees: Array, children: Array) -> Array:
    """The position of each tree's first node that is no node's child."""
    has_parent = np.zeros(len(trees), bool)
    has_parent[children] = True
    orphans = np.flatnonzero(~has_parent)
    return orphans[np.unique(trees[orphans], return_index=True)[1]]


def _named_modes(names: tuple[str, ...]) -> Array:
    codes = {"LEAF": LEAF} | {mode.name: mode.value for mode in Mode if mode is not Mode.BRANCH_MEMBER}
    if unknown := set(names) - codes.keys():
        raise invalid(f"nodes_modes must be among {', '.join(codes)}, but has {min(unknown)!r}")
    return np.fromiter(map(codes.get, names), np.int8, len(names))


def _leaf_table(shape: tuple[int, int], leaves: Array, targets: Array, weights: Array, aggregate: Aggregate) -> Array:
    if shape[1] < 1:
        raise invalid(f"a tree ensemble needs at least one target or class, found {shape[1]}")
    reduction, no_vote = REDUCTIONS[aggregate]
    table = np.full(checked_shape(shape, weights.dtype), no_vote, weights.dtype)
    reduction.at(table, (leaves, _within(targets, shape[1], "target and class ids")), weights)
    return table


def _members(values: Array, branches: Array) -> Array:
    """`values` holds one set for each of `branches`, each ended by a NaN (which the last may lack)."""
    ends = np.isnan(values)
    set_count = int(ends[:-1].sum()) + min(1, len(values))
    if set_count != len(branches):
        raise invalid(f"membership_values has {set_count} sets for {len(branches)} BRANCH_MEMBER nodes")
    return _member_keys(branches[np.cumsum(ends)[~ends]], values[~ends])


def _member_keys(branches: Array, values: Array) -> Array:
    return np.stack([branches, values], axis=1, dtype=np.float64).view(np.complex128).ravel()


def _missing_goes_true(attributes: Attributes, count: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    return _sized(np.array(attributes.get(name) or np.zeros(count), bool), count, name)


def _features(ids: Array) -> Array:
    return _within(ids, 2**31, "nodes_featureids")


def _columns(attributes: Attributes, prefix: str, count: int, names: str) -> dict[str, Array]:
    """The lists of integers `prefix_name`, which describe `count` things side by side."""
    return {
        name: _sized(np.fromiter(attributes.get(f"{prefix}_{name}", ()), np.int64), count, f"{prefix}_{name}")
        for name in names.split()
    }


def _sized(values: Array, count: int, name: str) -> Array:
    if len(values) != count:
        raise invalid(f"{name} must have {count} entries, found {len(values)}")
    return values


def _within(values: Array, limit: int, name: str) -> Array:
    require_within(name, values, limit - 1)
    return values.astype(np.int32)
