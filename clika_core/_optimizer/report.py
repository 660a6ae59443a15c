"""What an optimization did."""

import attrs

from clika_core._printable import printable


@attrs.frozen(kw_only=True)
class OptimizeReport:
    """The outcome of `ModelGraph.optimize`. Node counts include subgraphs. It prints as a table."""

    iterations: int
    #: Whether the last iteration ran in full and changed nothing.
    converged: bool
    #: The error of each transform that was undone.
    failures: dict[str, Exception]
    nodes_before: int
    nodes_after: int
    #: How many times each transform changed the graph.
    changes: dict[str, int]
    seconds: dict[str, float]
    #: The transforms that changed the graph, in order: `stop_after=n` keeps the first n.
    applied: tuple[str, ...]

    def __str__(self) -> str:
        width = max(map(len, ("transform", *self.changes)))
        lines = [f"{'transform':<{width}}  changes  time (ms)"]
        for name, changes in self.changes.items():
            row = f"{name:<{width}}  {changes:>7}  {self.seconds[name] * 1e3:>9.1f}"
            if name in self.failures:
                error = self.failures[name]
                row += f"  undone: {type(error).__name__}: {' '.join(str(error).split())}"
            lines.append(printable(row))
        ending = "converged" if self.converged else "stopped without converging"
        rounds = f"{self.iterations} iteration{'' if self.iterations == 1 else 's'}"
        lines.append(f"{self.nodes_before} nodes -> {self.nodes_after}, {ending} after {rounds}")
        return "\n".join(lines)
