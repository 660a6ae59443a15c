"""Lays a region out in the table: the entries of its bodies, and those that jump between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from clika_core.loops import Branch, LoopKernel, Repeat, Strides, View
from clika_cpu.jit.image.entries import Entry
from clika_cpu.jit.steps.control import ResizeStacks, Skip, StackRow, TripTest

#: Gives the entries of some kernels. Their jumps and spans are relative, so they can lie anywhere.
Select = Callable[[Sequence[LoopKernel]], list[Entry]]


def branch_entries(kernel: Branch, select: Select) -> list[Entry]:
    then, otherwise = select(kernel.then), select(kernel.otherwise)
    test = Entry([Skip(kernel.condition)], kernel.nodes, jump=len(then) + 2, span=len(then) + len(otherwise) + 2)
    return [test, *then, Entry([Skip(None)], (), jump=len(otherwise) + 1), *otherwise]


def repeat_entries(kernel: Repeat, select: Select) -> list[Entry]:
    def resize(room: int | None) -> list[Entry]:
        stacks = [stack.whole for stack in kernel.stacks]
        return [] if kernel.room is None else [Entry([ResizeStacks(kernel.counter, room)], (), resized=stacks)]

    trip = select(kernel.body) + resize(kernel.room)
    for row, whole in kernel.stacks:
        flat = Strides.dense([row.size])
        trip.append(Entry([StackRow(View(row, flat), View(whole, flat), kernel.counter)], ()))
    trip += select(kernel.updates)
    test = TripTest(kernel.counter, kernel.limit, kernel.condition, at_end=False)
    first = Entry([test], kernel.nodes, jump=len(trip) + 2, span=len(trip) + 2)
    last = Entry([attrs.evolve(test, at_end=True)], (), jump=-len(trip))
    return [*select(kernel.setup), first, *trip, last, *resize(None)]
