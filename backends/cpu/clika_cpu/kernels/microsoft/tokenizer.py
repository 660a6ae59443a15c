"""Tokenizer, with which exports of scikit-learn's text vectorizers begin."""

import re
from collections.abc import Callable, Iterator

from clika_core.backend import Array, invalid
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.regex import compiled
from clika_cpu.kernels.strings import padded_table

START_OF_TEXT, END_OF_TEXT = "\x02", "\x03"
# Groups, alternatives and lazy repeats: with these, the first match that `re` finds may not be the longest.
AMBIGUOUS = re.compile(r"[(|]|[*+?}]\?")
LEADING_FLAGS = re.compile(r"^\(\?[a-z]+\)")


@microsoft_kernel("Tokenizer", factory=True)
def tokenizer(
    *, mark: int, mincharnum: int, pad_value: str, separators: tuple[str, ...] = (), tokenexp: str = ""
) -> Callable[[Array], Array]:
    if bool(separators) == bool(tokenexp) or mincharnum < 1:
        raise invalid("exactly one of separators and tokenexp must be given, and mincharnum must be positive")
    by_character = separators == ("",) or tokenexp == "."
    patterns = [compiled(pattern) for pattern in separators or (tokenexp,)]

    def tokens(text: str) -> list[str]:
        if by_character:
            pieces = list(text)
        elif tokenexp:
            pieces = [text[start:end] for start, end in _longest_matches(patterns[0], text)]
        else:
            pieces = [text]
            for pattern in patterns:
                pieces = [part for piece in pieces for part in _between_matches(pattern, piece)]
        return [piece for piece in pieces if len(piece) >= mincharnum]

    def tokenize(x: Array) -> Array:
        if not x.size:
            return x
        rows = [tokens(text) for text in x.flat]
        if mark and any(rows):
            rows = [[START_OF_TEXT, *row, END_OF_TEXT] for row in rows]
        return padded_table(rows, x.shape, pad_value)[0]

    return tokenize


def _longest_matches(pattern: re.Pattern[str], text: str) -> Iterator[tuple[int, int]]:
    """The spans of the matches that are not empty."""
    ambiguous, position = AMBIGUOUS.search(pattern.pattern), 0
    while position < len(text) and (match := pattern.search(text, position)):
        start, end = match.span()
        while ambiguous and (match := _leaving_less(pattern, len(text) - end).match(text, start)):
            end = match.end()
        if end > start:
            yield start, end
        position = max(end, start + 1)


def _leaving_less(pattern: re.Pattern[str], count: int) -> re.Pattern[str]:
    """The same pattern, where fewer than `count` characters follow the match."""
    body = LEADING_FLAGS.sub("", pattern.pattern)
    return re.compile(f"(?:{body})(?!(?s:.){{{count}}})", pattern.flags)


def _between_matches(pattern: re.Pattern[str], text: str) -> list[str]:
    edges = [0, *(edge for span in _longest_matches(pattern, text) for edge in span), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
