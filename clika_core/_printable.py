"""Names in a model are a stranger's text, and may hold codes that a terminal would obey."""


def printable(text: object) -> str:
    """With escapes in the place of line breaks, terminal control codes and other invisible characters."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def printable_lines(text: object) -> str:
    """Like `printable`, but the line breaks stay."""
    return "\n".join(map(printable, str(text).split("\n")))
