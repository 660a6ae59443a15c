"""Attention for a decoder's one new token: a work-group's threads share the keys, and then the values' depth."""

from __future__ import annotations

from clika_core.gpu._scalars import FLOAT32, identity, operation
from clika_core.gpu._source import Point, Source, least
from clika_core.gpu._steps import Launch
from clika_core.gpu._target import Target
from clika_core.loops import Attention, accumulator, dims

MOST_THREADS = 128
_MINUS_INFINITY = identity("max", FLOAT32)


def generate_single_query(kernel: Attention, target: Target) -> Launch | None:
    """None if the device has too little local memory. It takes the keys in tiles, with a running softmax."""
    key_depth, value_depth = dims.static(kernel.k.shape[2]), dims.static(kernel.v.shape[2])
    s = Source(target, "attention", min(target.threads, MOST_THREADS))
    if 4 * (2 * s.threads + key_depth + 12) > target.local_memory:
        return None
    s.groups, keys, columns = kernel.shape[0], s.size(kernel.k.shape[1]), -(-value_depth // s.threads)
    s.line(f"LOCAL float query[{key_depth}]; LOCAL float scores[{s.threads}]; LOCAL float powers[{s.threads}];")
    s.line(f"float sums[{columns}] = {{0}};")
    batch, peak, total = s.let("GROUP"), s.let(_MINUS_INFINITY, "float"), s.let("0", "float")
    with s.loop(key_depth, "THREAD", s.threads) as d:
        s.line(f"query[{d}] = {s.element(kernel.q, [batch, '0', d])};")
    s.line("BARRIER;")
    with s.loop(keys, step=s.threads) as first:
        key, count = s.let(f"{first} + THREAD"), s.let(least(f"{keys} - {first}", str(s.threads)))
        with s.block(f"if (THREAD < {count})"):
            dot = s.let("0", "float")
            with s.loop(key_depth) as d:
                s.line(f"{dot} = MULTIPLY_ADD(query[{d}], {s.element(kernel.k, [batch, key, d])}, {dot});")
            s.line(f"scores[THREAD] = {Point(s, [batch, '0', key], {accumulator(FLOAT32): dot}).value(kernel.score)};")
        s.line("BARRIER;")
        old = s.let(peak, "float")
        with s.loop(count) as i:
            s.line(f"{peak} = {operation('max', FLOAT32, [peak, f'scores[{i}]'])};")
        # While every key so far is masked out, subtracting the peak would give NaN.
        shift = s.let(f"{peak} == {_MINUS_INFINITY} ? 0.0f : {peak}", "float")
        s.line(f"if (THREAD < {count}) powers[THREAD] = exp(scores[THREAD] - {shift});")
        s.line("BARRIER;")
        factor = s.let(f"exp({old} - {shift})", "float")
        s.line(f"{total} *= {factor};")
        with s.loop(count) as i:
            s.line(f"{total} += powers[{i}];")
        with (
            s.loop(columns, unroll=True) as j,
            s.block(f"if ({(column := f'(THREAD + {j} * {s.threads})')} < {value_depth})"),
        ):
            s.line(f"sums[{j}] *= {factor};")
            with s.loop(count) as i:
                value = s.element(kernel.v, [batch, f"({first} + {i})", column])
                s.line(f"sums[{j}] = MULTIPLY_ADD(powers[{i}], {value}, sums[{j}]);")
    with (
        s.loop(columns, unroll=True) as j,
        s.block(f"if ({(column := f'(THREAD + {j} * {s.threads})')} < {value_depth})"),
    ):
        finish_row(s, kernel, [batch, "0", column], f"sums[{j}]", total)
    return s.finish()


def finish_row(s: Source, kernel: Attention, at: list[str], weighted: str, total: str) -> None:
    """Store one result, from the weighted sum of its values and the total of the weights."""
    keys, result = s.size(kernel.k.shape[1]), s.let(f"{weighted} / {total}", "float")
    with s.block(f"if (!({total if kernel.nan_to_zero else keys} > 0))"):
        # Weights of zero still give NaN where a value is not finite.
        s.line(f"{result} = 0.0f;")
        with s.loop(keys) as key:
            s.line(f"{result} += 0.0f * {s.element(kernel.v, [at[0], key, at[2]])};")
    Point(s, at, {accumulator(FLOAT32): result}).store(kernel.stores)
