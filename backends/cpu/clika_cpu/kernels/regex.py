"""RegexFullMatch. ONNX's patterns are RE2's, which are translated for Python's `re`."""

import re
import sys
import unicodedata
from collections.abc import Callable

import numpy as np

from clika_core.backend import Array, invalid, unsupported
from clika_cpu.kernels.registry import kernel

# A pattern is read an escape or a bracket at a time, because RE2's syntax differs from Python's in those alone.
PATTERN_TOKEN = re.compile(r"\\Q.*?(?:\\E|\Z)|\\[pP](?:\{.*?\}|.)|\\x\{\w+\}|\\.|\[:\^?[a-z]+:\]|\[\^?\]?|.", re.DOTALL)
ASCII_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
PERL_CLASSES = {"d": "0-9", "s": r"\t\n\f\r ", "w": ASCII_CLASSES["word"]}


@kernel("RegexFullMatch", factory=True)
def regex_full_match(*, pattern: str) -> Callable[[Array], Array]:
    match = compiled(pattern).fullmatch
    return lambda x: np.fromiter(map(bool, map(match, x.flat)), bool, x.size).reshape(x.shape)


def compiled(pattern: str) -> re.Pattern[str]:
    """An RE2 pattern, compiled by `re`."""
    try:
        return re.compile(_python_pattern(pattern))
    except re.error as error:
        raise invalid(f"{pattern!r} is not a regular expression: {error}") from error


def _python_pattern(pattern: str) -> str:
    parts, in_brackets = [], False
    for token in PATTERN_TOKEN.findall(pattern):
        if (ranges := _named_class(token, in_brackets)) is not None:
            parts.append(ranges if in_brackets else f"[{ranges}]")
        elif token.startswith("\\Q"):
            parts.append(re.escape(token[2:].removesuffix("\\E")))
        elif token.startswith("\\x{"):
            parts.append(f"\\U{token[3:-1]:0>8}")
        elif in_brackets:
            parts.append("\\" + token if token[0] in "[&|~" else token)
            in_brackets = not token.endswith("]") or token.startswith("\\")
        else:
            parts.append({r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:\B)"}.get(token, token))
            in_brackets = token.startswith("[") and not token.startswith("[:")
    return "".join(parts)


def _named_class(token: str, in_brackets: bool) -> str | None:
    """The ranges that a token such as `\\d`, `\\p{Lu}` or `[:alpha:]` stands for."""
    if in_brackets and token.startswith("[:") and (name := token.strip("[:^]")) in ASCII_CLASSES:
        ranges, negated = ASCII_CLASSES[name], "^" in token
    elif token[0] == "\\" and token[1:].lower() in PERL_CLASSES:
        ranges, negated = PERL_CLASSES[token[1].lower()], token[1].isupper()
    elif token[:2] in (r"\p", r"\P"):
        return _unicode_class(token[2:].strip("{^}"), negated=(token[1] == "P") != ("^" in token))
    else:
        return None
    if not negated:
        return ranges
    return (
        _ranges(np.array([re.match(f"[^{ranges}]", chr(code)) is not None for code in range(128)])) + "\x80-\U0010ffff"
    )


def _unicode_class(category: str, *, negated: bool) -> str:
    categories = np.array(list(map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))))
    if not (members := np.char.startswith(categories, category)).any():
        raise unsupported(f"\\p{{{category}}} in a pattern: of the Unicode classes, only general categories are known")
    return _ranges(members != negated)


def _ranges(members: Array) -> str:
    """The runs of code points at which `members` is true."""
    edges = np.flatnonzero(np.diff(members, prepend=False, append=False))
    return "".join(f"\\U{start:08x}-\\U{end - 1:08x}" for start, end in edges.reshape(-1, 2))
