"""State: what a graph carries from one run to the next."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

from clika_core._errors import ClikaError, Status, invalid
from clika_core._runtime import tensors
from clika_core._runtime.feeds import Interface, listed
from clika_core._runtime.state.runs import StatefulRun, Values
from clika_core._runtime.state.wiring import Wiring, check_names
from clika_core._stopping import raise_if_stopped
from clika_core._types import ExecutionOptions

if TYPE_CHECKING:
    from clika_core._runtime.engine import Engine


class State:
    """The values that a graph carries from each run to the next. Get one from `graph.new_state`.

    One call at a time may use it: another is FAILED_PRECONDITION. So is every use after `close`, or the graph's.
    """

    def __init__(self, values: Values, siblings: weakref.WeakSet[State]) -> None:
        self._wiring, self._siblings = values.wiring, siblings
        self._values: Values | None = values
        #: The calls that want the state. The first has it.
        self._claims: list[object] = []
        siblings.add(self)

    @property
    def can_truncate(self) -> bool:
        """Whether every value is only appended to, as the keys and values of attention are."""
        return all(carry.append for carry in self._wiring.carries.values())

    @property
    def nbytes(self) -> int:
        """The memory that it holds, with any room to grow. 0 once it is closed."""
        if (values := self._values) is None:
            return 0
        return _bytes_of([*values.loose.values(), *(values.pools.arrays if values.pools else ())])

    def __getitem__(self, name: str) -> Any:
        """A copy on the host of what the input `name` gets next. A size that the first run tells is 1 until then."""
        if name not in self._wiring.carries:
            raise invalid(f"the state has no input {name!r}; it has {listed([*self._wiring.carries])}")
        with _claimed([self]) as (values,):
            if values.pools and name not in self._wiring.unpooled:
                return values.pools.views()[name].astype(self._wiring.carries[name].spec.dtype, order="C")
            if name not in values.loose:
                return self._wiring.first_value(name, None)
            return tensors.copy_of(tensors.to_host(values.loose[name], values.device), values.device)

    def copy(self) -> State:
        """A state of the same graph with the same values, which goes its own way from here."""
        with _claimed([self]) as (values,):
            return State(values.copied(), self._siblings)

    def truncate(self, length: int) -> None:
        """Cut each growing axis back to its first `length` positions. FAILED_PRECONDITION unless `can_truncate`."""
        carries = self._wiring.carries
        if fixed := [name for name, carry in carries.items() if not carry.append]:
            raise ClikaError(Status.FAILED_PRECONDITION, f"the state cannot be cut back: {listed(fixed)} does not grow")
        with _claimed([self]) as (values,):
            lengths = [x.shape[carries[name].growing_axis] for name, x in values.loose.items()]
            most = min([*lengths, values.pools.length] if values.pools else lengths, default=0)
            if not hasattr(length, "__index__") or not 0 <= operator.index(length) <= most:
                raise invalid(f"the state can be cut back to a length from 0 to {most}, not to {length!r}")
            cut = {
                name: tensors.to_host(x, values.device).take(range(length), carries[name].growing_axis)
                for name, x in values.loose.items()
            }
            pools = values.pools and values.pools._replace(length=operator.index(length))
            self._values = Values(self._wiring, values.device, cut, pools)

    def close(self) -> None:
        """Release its memory. A second call changes nothing."""
        if self._values is not None:
            with _claimed([self]):
                self._values = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self) -> State:
        return self.copy()

    def __deepcopy__(self, _: object) -> State:
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a State cannot be pickled: read its values by name, and give them to new_state as `initial`")

    def __repr__(self) -> str:
        return "<State, closed>" if self._values is None else f"<State of {listed([*self._wiring.carries], 2)}>"


def new_state(engine: Engine, mapping: Any, initial: Any, siblings: weakref.WeakSet[State]) -> State:
    if not isinstance(mapping, Mapping) or not isinstance(initial, Mapping | None):
        raise invalid("a state takes a dict of output names by input name, and may take a dict of first values")
    interface, initial = engine.interface, initial or {}
    check_names(interface, mapping)
    if unknown := [name for name in initial if name not in mapping]:
        raise invalid(f"`initial` has {listed(unknown)}, but the state's inputs are {listed([*mapping])}")
    first = {
        name: tensors.copy_of(tensors.accept(x, interface.declared[name], engine.device), engine.device)
        for name, x in initial.items()
    }
    sized = frozenset(name for name, x in first.items() if getattr(x, "size", 0))
    wiring = _wiring(interface, tuple(mapping.items()), sized)
    for name in mapping.keys() - first.keys() - interface.defaulted:
        wiring.first_value(name, None)  # Refuses now what the first run would.
    return State(Values(wiring, engine.device, first), siblings)


@functools.lru_cache(16)
def _wiring(interface: Interface, pairs: tuple[tuple[str, str], ...], sized: frozenset[str]) -> Wiring:
    """A server makes a state for each request."""
    return Wiring(interface, dict(pairs), sized)


def run_with_states(
    engine: Engine,
    inputs: Sequence[Any],
    states: Sequence[Any],
    bound: Any,
    options: ExecutionOptions | None,
    siblings: weakref.WeakSet[State],
) -> list[list[Any]]:
    """One run for each state. Either all the states move on, or none does."""
    for state in states:
        _require_state(state)
        if state._siblings is not siblings:
            raise invalid("this State belongs to another graph")
    if len(set(states)) < len(states):
        raise invalid("one State was given for several runs; give each run its own, such as state.copy()")
    with _claimed(states) as held:
        runs = [StatefulRun(engine, values, given, bound) for values, given in zip(held, inputs, strict=True)]
        try:
            StatefulRun.compute_all(runs, options)
        except KeyboardInterrupt:
            # An interrupted step may go on for a while, and must not write where the next run does.
            for state, values in zip(states, held, strict=True):
                state._values = values.copied()
            raise
        raise_if_stopped()
        # No bytecode runs inside this call, so Ctrl-C cannot come between two states.
        list(map(setattr, states, itertools.repeat("_values"), [run.next_values for run in runs]))
    return [run.results for run in runs]


@contextlib.contextmanager
def tentative(state: Any) -> Iterator[State]:
    """Gives a draft to run with. The state is in use meanwhile, and takes the draft's values if the block ends well."""
    _require_state(state)
    with _claimed([state]) as (values,):
        draft = State(values, state._siblings)
        try:
            yield draft
            state._values = draft._values
        finally:
            draft._values = None


def _require_state(state: Any) -> None:
    if not isinstance(state, State):
        raise invalid(f"a state must come from new_state, found {type(state).__name__}")


@contextlib.contextmanager
def _claimed(states: Sequence[State]) -> Iterator[list[Values]]:
    """Gives the values of states that no other call is using."""
    claim, held = object(), []
    try:
        for state in states:
            state._claims.append(claim)
            if state._claims[0] is not claim:
                raise ClikaError(Status.FAILED_PRECONDITION, "this State is in use by another call")
            if (values := state._values) is None:
                raise ClikaError(Status.FAILED_PRECONDITION, "this State was closed, or its graph was")
            held.append(values)
        yield held
    finally:
        for state in states:
            if claim in state._claims:
                state._claims.remove(claim)


def _bytes_of(value: Any) -> int:
    return sum(map(_bytes_of, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)
