"""Operators on strings, which are object arrays of `str`."""

import re
from collections.abc import Callable

import numpy as np

from clika_core.backend import Array, Node, invalid
from clika_cpu.kernels.arguments import require_choice
from clika_cpu.kernels.registry import kernel

CASE_CHANGES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
# Turkish, Azerbaijani and Lithuanian: the languages whose casing departs from Unicode's default.
SPECIAL_CASING = re.compile(r"(tr|az|lt)(?![a-z])")


@kernel("StringConcat")
def string_concat(x: Array, y: Array) -> Array:
    return np.asarray(x + y, object)


@kernel("StringSplit")
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    return padded_table([text.split(delimiter or None, maxsplit) if text else [] for text in x.flat], x.shape, "")


def padded_table(rows: list[list[str]], shape: tuple[int, ...], padding: str) -> tuple[Array, Array]:
    """One row for each element of a tensor of `shape`, along a new last axis; and the rows' lengths."""
    counts = np.array([len(row) for row in rows], np.int64)
    table = np.full((len(rows), counts.max(initial=0)), padding, object)
    table[np.arange(table.shape[1]) < counts[:, None]] = np.array([piece for row in rows for piece in row], object)
    return table.reshape(*shape, table.shape[1]), counts.reshape(shape)


def _special_casing(node: Node) -> str | None:
    locale = node.attributes.get("locale", "")
    return f"the casing rules of locale {locale!r}" if SPECIAL_CASING.match(locale) else None


@kernel("StringNormalizer", factory=True, declines=_special_casing)
def string_normalizer(
    *, case_change_action: str = "NONE", is_case_sensitive: int = 0, stopwords: tuple[str, ...] = (), locale: str = ""
) -> Callable[[Array], Array]:
    require_choice("case_change_action", case_change_action, CASE_CHANGES)
    change, fold = CASE_CHANGES[case_change_action], CASE_CHANGES["NONE" if is_case_sensitive else "LOWER"]
    dropped = set(map(fold, stopwords))

    def normalize(x: Array) -> Array:
        if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
            raise invalid(f"the input must have the shape [C] or [1, C], found {list(x.shape)}")
        words = [change(word) for word in x.flat if fold(word) not in dropped]
        return np.array(words or [""], object).reshape(*x.shape[:-1], -1)

    return normalize
