"""Operators that run subgraphs."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from clika_core import TensorSpec
from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import checked_axis, integer, require_shape, single
from clika_cpu.kernels.refusals import require_within
from clika_cpu.kernels.registry import kernel

#: The type and shape of a scan output's rows. The compiler's descriptions have symbolic sizes.
RowForm = tuple[np.dtype, tuple[Any, ...]]


class Subgraph(Protocol):
    """A graph attribute, with the values that it reads from outer scopes already bound."""

    input_specs: Sequence[TensorSpec]
    output_specs: Sequence[TensorSpec]

    def __call__(self, *inputs: Any) -> list[Any]: ...


@kernel("If")
def if_(cond: Array, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return tuple(then_branch() if single("cond", cond) else else_branch())


@kernel("Loop")
def loop(
    trip_count: Array | None = None,
    cond: Array | None = None,
    *inputs: Any,
    body: Subgraph,
    row_shapes: tuple[RowForm | None, ...] = (),
    row_symbols: tuple[tuple[str, ...], ...] = (),
) -> tuple[Any, ...]:
    count = len(inputs) - len(row_symbols)
    carried = inputs[:count]
    _check_outputs(body, 1 + count)
    if len(body.input_specs) != 2 + count:
        raise invalid(f"its subgraph takes {len(body.input_specs)} inputs, but gets {2 + count}")
    # The body's condition counts even where the node has none: exporters write `for` with `break` that way.
    going = np.array(True) if cond is None else cond
    # The body may declare its counter and its condition as vectors.
    counter_dims, condition_dims = (spec.dims for spec in body.input_specs[:2])
    counter_rank = len(counter_dims or ())
    holds = np.array(True, ndmin=going.ndim if condition_dims is None else len(condition_dims))
    steps: list[list[Array]] = []
    for iteration in itertools.count() if trip_count is None else range(integer("the trip count", trip_count)):
        if not single("the loop's condition", going):
            break
        going, *results = body(np.array(iteration, np.int64, ndmin=counter_rank), holds, *carried)
        carried = tuple(results[:count])
        if len(results) > count:
            steps.append(results[count:])
    specs = body.output_specs[1 + count :]
    return (*carried, *_stacked(steps, specs if steps else _row_specs(specs, row_shapes, row_symbols, inputs[count:])))


@kernel("Scan")
def scan(
    *inputs: Any,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: tuple[int, ...] = (),
    scan_input_directions: tuple[int, ...] = (),
    scan_output_axes: tuple[int, ...] = (),
    scan_output_directions: tuple[int, ...] = (),
    batched: int = 0,
    directions: tuple[int, ...] = (),
    row_shapes: tuple[RowForm | None, ...] = (),
    row_symbols: tuple[tuple[str, ...], ...] = (),
) -> tuple[Array, ...]:
    inputs, sizes = inputs[: len(inputs) - len(row_symbols)], inputs[len(inputs) - len(row_symbols) :]
    if not 1 <= num_scan_inputs <= len(inputs) - batched:
        raise invalid(f"num_scan_inputs must be in [1, {len(inputs) - batched}], found {num_scan_inputs}")
    states, scanned = inputs[batched:-num_scan_inputs], inputs[-num_scan_inputs:]
    _check_outputs(body, len(states))
    strides = _strides(scan_input_directions or directions, num_scan_inputs, "scan_input_directions")
    specs = body.output_specs[len(states) :]
    if batched or any(x.size == 0 for x in scanned):
        specs = _row_specs(specs, row_shapes, row_symbols, sizes)
    if batched:
        return _scan_batch(body, inputs[0], states, scanned, strides, specs)

    axes = _one_each(scan_input_axes, num_scan_inputs, "scan_input_axes")
    sequences = [np.moveaxis(x, checked_axis(axis, x.ndim), 0) for x, axis in zip(scanned, axes, strict=True)]
    states, stacks = _scan(body, states, sequences, strides, specs)
    axes = _one_each(scan_output_axes, len(stacks), "scan_output_axes")
    strides = _strides(scan_output_directions, len(stacks), "scan_output_directions")
    layouts = zip(stacks, axes, strides, strict=True)
    return (*states, *(np.moveaxis(y[::stride], 0, checked_axis(axis, y.ndim)) for y, axis, stride in layouts))


def _scan(
    body: Subgraph, states: tuple[Array, ...], sequences: list[Array], strides: list[int], specs: Sequence[TensorSpec]
) -> tuple[tuple[Array, ...], list[Array]]:
    """The final states and the stacked outputs of a scan along the first axis."""
    length, count = _common_length(sequences, "the scanned inputs"), len(states)
    sequences = [x[::stride] for x, stride in zip(sequences, strides, strict=True)]
    steps = []
    for position in range(length):
        results = body(*states, *(x[position, ...] for x in sequences))
        states = tuple(results[:count])
        steps.append(results[count:])
    return states, _stacked(steps, specs)


def _scan_batch(
    body: Subgraph,
    lengths: Array | None,
    states: tuple[Array, ...],
    scanned: tuple[Array, ...],
    strides: list[int],
    specs: Sequence[TensorSpec],
) -> tuple[Array, ...]:
    """Opset 8 scans each entry of a batch by itself, and pads the outputs of short entries with zeros."""
    batch, longest = _common_length([*states, *scanned], "the batched inputs"), scanned[0].shape[1]
    lengths = np.full(batch, longest) if lengths is None else lengths
    require_shape("sequence_lens", lengths, [batch])
    require_within("sequence_lens", lengths, longest)
    entries = [
        _scan(body, tuple(state[entry, ...] for state in states), [x[entry, :length] for x in scanned], strides, specs)
        for entry, length in enumerate(lengths)
    ]
    # Only an entry that took a step shows what shapes the outputs have.
    examples = entries[lengths.argmax()][1] if batch else _stacked([], specs)
    outputs = [np.zeros((batch, longest, *example.shape[1:]), example.dtype) for example in examples]
    for entry in np.flatnonzero(lengths):
        for output, stack in zip(outputs, entries[entry][1], strict=True):
            output[entry, : len(stack)] = stack
    finals = _stacked([final for final, _ in entries], body.output_specs[: len(states)]) if batch else states
    return (*finals, *outputs)


@kernel("SequenceMap")
def sequence_map(*inputs: Sequence[Array] | Array, body: Subgraph) -> tuple[list[Array], ...]:
    length = _common_length([x for x in inputs if isinstance(x, Sequence)], "the sequences")
    steps = [body(*(x[position] if isinstance(x, Sequence) else x for x in inputs)) for position in range(length)]
    return tuple([step[index] for step in steps] for index in range(len(body.output_specs)))


def _row_specs(
    declared: Sequence[TensorSpec],
    forms: Sequence[RowForm | None],
    symbols: Sequence[Sequence[str]],
    vectors: Sequence[Array],
) -> list[TensorSpec]:
    """The rows as the compiler describes them, or else as declared. The `vectors` hold the values of the `symbols`."""
    from clika_core.ops import dims  # Few runs come here, and a start need not wait for it.

    values = {name: 0 for names in symbols for name in names}
    for names, vector in zip(symbols, vectors, strict=True):
        values.update(zip(names, map(int, vector.flat), strict=False))
    return [
        spec if form is None else TensorSpec(spec.name, form[0], dims.evaluator(form[1])(values))
        for spec, form in itertools.zip_longest(declared, forms)
    ]


def _stacked(steps: Sequence[Sequence[Array]], specs: Sequence[TensorSpec]) -> list[Array]:
    """Each of the steps' outputs along a new first axis. With no steps, the `specs` give the types and shapes."""
    if not steps:
        return [np.empty((0, *(max(0, dim) for dim in spec.dims or ())), spec.dtype or np.float32) for spec in specs]
    columns = list(zip(*steps, strict=True))
    for spec, column in zip(specs, columns, strict=True):
        if len(shapes := {part.shape for part in column}) > 1:
            raise invalid(f"the scan output {spec.name!r} must keep one shape, but has {sorted(shapes)[:2]}")
    return [np.stack(column) for column in columns]


def _check_outputs(body: Subgraph, least: int) -> None:
    if len(body.output_specs) < least:
        raise invalid(f"the body must have at least {least} outputs, found {len(body.output_specs)}")


def _common_length(sequences: Sequence[Any], what: str) -> int:
    if len(lengths := set(map(len, sequences))) != 1:
        raise invalid(f"{what} must have one length, found {sorted(lengths)}")
    return lengths.pop()


def _one_each(values: tuple[int, ...], count: int, name: str) -> tuple[int, ...]:
    if len(values) not in (0, count):
        raise invalid(f"{name} must have {count} entries, found {len(values)}")
    return values or (0,) * count


def _strides(directions: tuple[int, ...], count: int, name: str) -> list[int]:
    if set(directions) - {0, 1}:
        raise invalid(f"{name} must be 0 or 1, found {list(directions)}")
    return [-1 if backwards else 1 for backwards in _one_each(directions, count, name)]
