"""Runs a list of transforms to a fixed point, and undoes those that fail."""

import time
from collections.abc import Callable, Sequence

import attrs
import onnx_ir as ir

from clika_core._errors import ClikaError, Status, invalid
from clika_core._frontend.files.traversal import graphs_within
from clika_core._frontend.model.copying import copy_model
from clika_core._optimizer.checks import Checker
from clika_core._optimizer.facts import Facts
from clika_core._optimizer.options import OptimizeOptions
from clika_core._optimizer.report import OptimizeReport
from clika_core._plugins.hooks import Transform


@attrs.define(eq=False)
class _Entry:
    """One place in the list of transforms. Two places may have the same name."""

    name: str
    function: Callable[[ir.Model], bool]
    #: Shipped with clika, and so known to keep each value's meaning and to say truly whether it changed anything.
    built_in: bool
    seconds: float = 0.0
    error: Exception | None = None


def optimize(
    model: ir.Model, transforms: Sequence[Callable[[ir.Model], bool]], options: OptimizeOptions
) -> tuple[ir.Model, OptimizeReport]:
    """Return an optimized copy of `model`, which stays as it is, and the report.

    A failed transform is undone by starting again without it, since a copy for each would cost more than its work.
    """
    if not isinstance(options, OptimizeOptions):
        raise invalid(f"expected OptimizeOptions, found {type(options).__name__}")
    entries = _entries(transforms, options.skip)
    checker = Checker(model)
    attempt = _Attempt(copy_model(model), checker, options, careful=False)
    while not attempt.run([entry for entry in entries if entry.error is None]):
        attempt = _Attempt(copy_model(model), checker, options, careful=True)

    changes, seconds = {entry.name: 0 for entry in entries}, {entry.name: 0.0 for entry in entries}
    for name in attempt.applied:
        changes[name] += 1
    for entry in entries:
        seconds[entry.name] += entry.seconds
    return attempt.model, OptimizeReport(
        iterations=attempt.iterations,
        converged=attempt.converged,
        failures={entry.name: entry.error for entry in entries if entry.error is not None},
        nodes_before=_count_nodes(model),
        nodes_after=_count_nodes(attempt.model),
        changes=changes,
        seconds=seconds,
        applied=tuple(attempt.applied),
    )


def are_built_in(transforms: Sequence[Callable[[ir.Model], bool]]) -> bool:
    return all(_entry(transform).built_in for transform in transforms)


def optimize_in_place(model: ir.Model, transforms: Sequence[Callable[[ir.Model], bool]]) -> bool:
    """For built-in transforms, which need no original to be checked against. After False, the model is spoilt."""
    return _Attempt(model, Checker(model), OptimizeOptions(), careful=False).run(_entries(transforms, ()))


@attrs.define
class _Attempt:
    """One run over a fresh copy of the model.

    Unless it is `careful`, the built-in transforms' changes are checked together, which is much cheaper.
    """

    model: ir.Model
    checker: Checker
    options: OptimizeOptions
    careful: bool
    iterations: int = 0
    converged: bool = False
    applied: list[str] = attrs.Factory(list)
    _unchecked: bool = False
    # The built-in transforms that found nothing to do in the graph as it is now.
    _idle: set[_Entry] = attrs.Factory(set)
    _facts: Facts = attrs.Factory(lambda self: Facts(self.model), takes_self=True)

    def run(self, entries: Sequence[_Entry]) -> bool:
        """False if the copy is spoilt. The entry to blame, if that is known, then has its error set."""
        while self.iterations < self.options.max_iterations and not self.converged and not self._is_stopped():
            self.iterations += 1
            if self._facts.refresh():
                self._idle.clear()
            applied_before = len(self.applied)
            for entry in entries:
                if self._is_stopped():
                    break
                if entry not in self._idle and not self._apply(entry):
                    return False
            self.converged = len(self.applied) == applied_before
        return self._is_sound()

    def _is_stopped(self) -> bool:
        return len(self.applied) == self.options.stop_after

    def _apply(self, entry: _Entry) -> bool:
        if not entry.built_in and not self._is_sound():
            return False
        start = time.perf_counter()
        try:
            changed = self._call(entry)
        except Exception as error:
            if not self._unchecked:  # else an earlier transform may be the cause, which a careful attempt will tell
                entry.error = error
            return False
        finally:
            entry.seconds += time.perf_counter() - start
        if changed:
            self.applied.append(entry.name)
            self._unchecked = entry.built_in and not self.careful
            self._idle.clear()
        elif entry.built_in:
            self._idle.add(entry)
        return True

    def _call(self, entry: _Entry) -> bool:
        if entry.built_in:
            with self._facts.shared():
                changed = entry.function(self.model)
            if changed and self.careful:
                self.checker.check(self.model)
            return changed
        changed = bool(entry.function(self.model))
        self._facts.forget()
        self.checker.check_closely(self.model)
        return changed

    def _is_sound(self) -> bool:
        if self._unchecked:
            try:
                self.checker.check(self.model)
            except ClikaError:
                return False
            self._unchecked = False
        return True


def _entries(transforms: Sequence[Callable[[ir.Model], bool]], skip: Sequence[str]) -> list[_Entry]:
    entries = [_entry(transform) for transform in transforms]
    names = [entry.name for entry in entries]
    if unknown := [name for name in skip if name not in names]:
        raise ClikaError(Status.NOT_FOUND, f"no transform {unknown[0]!r} to skip; there are {', '.join(names)}")
    return [entry for entry in entries if entry.name not in skip]


def _entry(transform: Callable[[ir.Model], bool]) -> _Entry:
    if not callable(transform):
        raise invalid(f"a transform must be a function of an onnx_ir.Model, found {transform!r}")
    if isinstance(transform, Transform):
        package = getattr(transform.function, "__module__", "").partition(".")[0]
        return _Entry(transform.name, transform.function, built_in=package == "clika_transforms")
    return _Entry(getattr(transform, "__name__", type(transform).__name__), transform, built_in=False)


def _count_nodes(model: ir.Model) -> int:
    return sum(map(len, graphs_within(model.graph)))
