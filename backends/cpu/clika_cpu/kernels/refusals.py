"""Range checks for inputs, and reasons for declining a node before it runs."""

from collections.abc import Callable, Mapping

from clika_core.backend import Array, Node, invalid

Decline = Callable[[Node], str | None]


def require_within(name: str, values: Array, last: float) -> None:
    """For indices and lengths that, unlike Gather's, cannot count from the end."""
    if (outside := values[~((values >= 0) & (values <= last))]).size:
        raise invalid(f"{name} must be in [0, {last}], found {outside[0]}")


def only_attributes(*known: str) -> Decline:
    """Gives a kernel that takes `**attributes` the check that a signature gives the others."""

    def declines(node: Node) -> str | None:
        unknown = sorted(node.attributes.keys() - known)
        return f"unknown attribute {', '.join(unknown)}" if unknown else None

    return declines


def lacking(*switches: str, inputs: Mapping[int, str] | None = None) -> Decline:
    """Declines a node that turns on one of `switches` or gives one of `inputs` (names by position)."""

    def declines(node: Node) -> str | None:
        used = [f"attribute {name}" for name in switches if node.attributes.get(name) not in (None, 0, "NONE")]
        used += [f"input {name}" for position, name in (inputs or {}).items() if node.input(position)]
        return f"no support for {', '.join(used)}" if used else None

    return declines
