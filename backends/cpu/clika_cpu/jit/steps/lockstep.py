"""Lets the tasks of one step work through rounds together, each round waiting for the one before."""

from __future__ import annotations

from collections.abc import Iterator

from clika_cpu.jit.codegen import system_calls
from clika_cpu.jit.codegen.step_function import StepFunction
from clika_cpu.jit.codegen.values import Index, Pointer
from clika_cpu.loader.layout import SPACING


def counter_words(members: int) -> int:
    return (1 + members) * SPACING


def in_lockstep(
    f: StepFunction, counters: Pointer, own: Index, members: Index, rounds: Index
) -> Iterator[tuple[Index, Index]]:
    """Loop over the rounds, and the shares of each that fall to this task. The `counters` start at zero.

    The scheduler may run the tasks one after another. So a task takes every share that nobody has begun, and waits only
    for those that are under way.
    """
    for serial in f.loop(0, rounds):
        f.give_up_if_stopped()
        if isinstance(members, int) and members == 1:
            yield serial, 0
            continue
        for distance in f.loop(0, members):
            share = (own + distance) % members
            begun = counters + (1 + share) * SPACING
            with f.when(begun.atomic_load().equals(serial)), f.when(begun.compare_exchange(serial, serial + 1)):
                yield serial, share
                counters.atomic_add(1)
        spins = f.variable(0)
        with f.repeat() as leave_if:
            leave_if(counters.atomic_load() >= (serial + 1) * members)
            system_calls.relax(f, spins.get())
            spins.set(spins.get() + 1)
