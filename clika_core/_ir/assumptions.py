"""What a plan takes for granted about sizes. Each assumption leaves a guard, which is checked in every run."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from clika_core._ir import dims
from clika_core._ir.dims import Dim, Sym

Guard = tuple[Sym, str]  # an expression, and how it compares with zero: ">=", "==" or "!="


class ShapeError(Exception):
    """The node is invalid for these types or shapes."""


class Undecided(Exception):
    """Raised by a shape rule, or for it by the `Context`, when the node's results cannot be described before the run.

    It is no error: a kernel computes the node, and the nodes after it are planned from what that kernel returns.
    """


class Snapshot(NamedTuple):
    guards: dict[Guard, None]
    replacements: dict[str, Dim]
    stages: dict[str, int]


class Assumptions:
    """Answers questions about sizes: by proof, else by the sizes of the run at hand, else by what is usual.

    With `sound` it assumes nothing beyond the model being valid, and raises `Undecided` instead.
    """

    def __init__(self, *, sound: bool = False) -> None:
        self.sound = sound
        self.replacements: dict[str, Dim] = {}
        self._names: dict[Hashable, str] = {}
        self.begin_pass()

    def begin_pass(self) -> None:
        """Start over, but keep the equalities found so far, so that they apply from the first node on."""
        self.guards: dict[Guard, None] = {}
        #: For each symbol, the point in a run at which it gets its value; 0 is the start.
        self.stages: dict[str, int] = {}
        self.wants_hints = False
        #: The last thing that was asked for and that the run at hand denied, as the guard that holds instead.
        self.refutation: tuple[Dim, str] | None = None
        self._hints: dict[str, Dim] = {}
        self._resolved: dict[Dim, Dim] = {}

    def snapshot(self) -> Snapshot:
        """What is assumed so far, for `restore`."""
        return Snapshot(dict(self.guards), dict(self.replacements), dict(self.stages))

    def restore(self, snapshot: Snapshot) -> None:
        """Take back all that was assumed since. The refutation stays, so that other sizes get another attempt."""
        self.guards, self.replacements, self.stages = snapshot
        self._resolved.clear()
        if self.refutation is not None and dims.symbols_of(self.refutation[0]) <= self.stages.keys():
            self._guard(*self.refutation)

    def symbol(self, key: Hashable, stage: int, hint: int | None, *, signed: bool = False) -> Sym:
        """The symbol for `key`, which gets its value at `stage` of a run. Shape rules seldom need one.

        `hint` is its value in the run at hand, if that is known. Only a `signed` symbol may be negative.
        """
        name = self._names.setdefault(key, f"{'e' if signed else 's'}{len(self._names)}")
        self.stages[name] = stage
        if hint is not None:
            self._hints[name] = hint
        return dims.symbol(name, -(2**63), 2**63 - 1) if signed else dims.symbol(name)

    def unknown(self) -> Sym:
        """A size that nothing binds, for sound analysis."""
        return self.symbol(object(), 0, None)

    def stage(self, dim: Dim) -> int:
        """The point in a run from which all the symbols of `dim` have values; 0 is the start."""
        return max((self.stages[name] for name in dims.symbols_of(dim)), default=0)

    def resolve(self, dim: Dim) -> Dim:
        """`dim` in its simplest form, given the equalities assumed."""
        if not isinstance(dim, Sym) or not self.replacements:
            return dim
        if (known := self._resolved.get(dim)) is None:
            result: Dim = dim
            for _ in range(8):
                simpler = dims.substitute(result, self.replacements)
                if simpler == result or not dims.symbols_of(simpler) <= self.stages.keys():
                    break
                result = simpler
            if self.hint(dim - result) not in (0, None):
                result = dim
            self._guard(dim - result, "==")
            known = self._resolved[dim] = result
        return known

    def hint(self, dim: Dim) -> int | None:
        """The value of `dim` in the run at hand, or None. It leaves no guard, so other runs may differ."""
        value = dims.substitute(dim, self._hints) if self._hints else dim
        return None if isinstance(value, Sym) else value

    def at_most(self, a: Dim, b: Dim, *, usually: bool = True) -> bool:
        """Whether a <= b. The plan then serves only runs that agree. `usually` answers when no run is at hand."""
        gap = self.resolve(b - a)
        if dims.at_most(0, gap):
            return True
        if dims.at_most(gap, -1):
            return False
        if self.sound:
            raise Undecided
        hint = self.hint(gap)
        holds = usually if hint is None else hint >= 0
        self._guard(gap if holds else -gap - 1, ">=")
        if hint is not None and not holds:
            self.refutation = -gap - 1, ">="
        return holds

    def equal(self, a: Dim, b: Dim, *, usually: bool = True) -> bool:
        """Whether a == b. The plan then serves only runs that agree. `usually` answers when no run is at hand."""
        a, b = self.resolve(a), self.resolve(b)
        if a == b:
            return True
        if dims.at_most(a + 1, b) or dims.at_most(b + 1, a):
            return False
        if self.sound:
            raise Undecided
        hint = self.hint(a - b)
        holds = usually if hint is None else hint == 0
        self._guard(a - b, "==" if holds else "!=")
        if holds:
            self._unify(a, b)
        elif hint is not None:
            self.refutation = a - b, "!="
        return holds

    def try_at_most(self, a: Dim, b: Dim) -> bool:
        """Assume a <= b unless the run at hand says otherwise; False promises nothing."""
        if self.sound:
            return dims.at_most(a, b)
        hint = self.hint(b - a)
        if hint is not None and hint < 0:
            self.refutation = a - b - 1, ">="
            return False
        return self.at_most(a, b)

    def try_equal(self, a: Dim, b: Dim) -> bool:
        """Assume a == b unless the run at hand says otherwise; False promises nothing."""
        return a == b or (not self.sound and self.hint(a - b) in (0, None) and self.equal(a, b))

    def require_at_most(self, a: Dim, b: Dim, problem: str) -> None:
        """Refuse the node, with `problem` as the message, unless a <= b."""
        is_violated = dims.at_most(b + 1, a) if self.sound else not self.at_most(a, b)
        if is_violated:
            raise ShapeError(problem)

    def require_equal(self, a: Dim, b: Dim, what: str) -> Dim:
        """Refuse the node unless a == b, and give the simpler of the two. `what` names them in the message."""
        if self.sound and isinstance(a - b, Sym):
            return b if isinstance(a, Sym) and not isinstance(b, Sym) else a
        if not self.equal(a, b):
            raise ShapeError(f"{what} must be equal, found {self.show(a)} and {self.show(b)}")
        return min(self.resolve(a), self.resolve(b), key=_complexity)

    def size(self, dim: Dim, what: str) -> Dim:
        """`dim`, which a valid run never has negative."""
        self.require_at_most(0, dim, f"{what} must not be negative, found {self.show(dim)}")
        return dims.maximum(dim, 0) if dims.bounds(dim)[0] <= -dims.LARGEST_SIZE * 2**14 else dim

    def fix(self, dim: Dim) -> int:
        """Tie the plan to the value that `dim` has in the run at hand."""
        value = self.hint(self.resolve(dim))
        if value is None:
            self.wants_hints = True
            raise Undecided
        self.equal(dim, value)
        return value

    def show(self, *shape: Dim) -> str:
        """Sizes for a message: their values in the run at hand, or question marks."""
        return ", ".join("?" if (hint := self.hint(dim)) is None else str(hint) for dim in shape)

    def _guard(self, dim: Dim, relation: str) -> None:
        if isinstance(dim, Sym):
            self.guards[dim, relation] = None

    def _unify(self, a: Dim, b: Dim) -> None:
        """Solve a == b for the part that is bound last, which keeps the guard ahead of every use."""
        gap = a - b
        assert isinstance(gap, Sym)
        solutions: list[tuple[Sym, Dim]] = []
        for term, scale in gap.terms.items():
            if len(term) == 1 and abs(scale) == 1:
                part = Sym({term: 1})
                solution = part - gap * scale
                if part.text not in str(solution) and dims.bounds(solution)[0] >= min(part.low, 0):
                    solutions.append((part, solution))
        simple, other = sorted((a, b), key=_complexity)
        if isinstance(other, Sym):
            solutions.append((other, simple))
        solutions = [(part, solution) for part, solution in solutions if self.stage(part) >= self.stage(solution)]
        if solutions:
            part, solution = max(solutions, key=lambda pair: _complexity(pair[0]))
            self.replacements[part.text] = solution
            self._resolved.clear()


def _complexity(dim: Dim) -> tuple[int, str]:
    return (len(dim.text), dim.text) if isinstance(dim, Sym) else (0, "")
