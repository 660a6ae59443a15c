"""Several runs of one token each as a single walk, which reads each weight once.

A *joint* entry is called once, with the runs for its rows. Its buffers are *stacked*: they hold the runs' parts end to
end. Any other entry is called for each run, with the tasks of all shared out together. The walk's arrays are the arena,
the stacked inputs and outputs, and then each run's own part of the arena, inputs and outputs. Its values are those of
each run in turn.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from clika_core.backend import Array
from clika_cpu.loader.layout import ARENA, MAX_ARGUMENTS, NO_ARRAY, ArgumentField, Call, Table, Values


def spread_table(first: Array, contents: Mapping[str, Any], runs: int, values_per_run: int, together: int) -> Array:
    """The table for so many runs, from the `first` run's. `together` is the address of the scheduler's function."""
    increments = np.zeros_like(first)
    positions, amounts = np.frombuffer(contents["increments"], np.int64).reshape(-1, 2).T
    increments[positions] = amounts
    words: list[int] = first[: Table.FIRST_ENTRY].tolist()
    for (start, end), is_joint in zip(_entries(first), contents["is_joint"], strict=True):
        if is_joint:
            words += (first[start:end] + runs * increments[start:end]).tolist()
            continue
        increments[start + Call.WORDS + ArgumentField.VALUE : end : ArgumentField.WORDS] = values_per_run
        calls = (first[start:end] + np.arange(runs)[:, None] * increments[start:end]).tolist()
        words += _as_one_entry(calls, together)
    words[Table.END] = len(words)
    words[Table.ARRAYS] = 1 + len(contents["stacked"]) + runs * words[Table.ARRAYS]
    return np.array(words, np.int64)


def _entries(table: Array) -> Iterator[tuple[int, int]]:
    start = Table.FIRST_ENTRY
    while start < len(table):
        end = start + Call.WORDS + int(table[start + Call.ARGUMENT_COUNT]) * ArgumentField.WORDS
        yield start, end
        start = end


def _as_one_entry(calls: list[list[int]], together: int) -> list[int]:
    """Or as they are, if they have too many arguments for one."""
    arguments = [NO_ARRAY, Values.ZERO, len(calls)]
    for call in calls:
        arguments += NO_ARRAY, Values.ZERO, call[Call.KERNEL]
        arguments += NO_ARRAY, Values.ZERO, 1 + call[Call.ARGUMENT_COUNT]
        arguments += ARENA, Values.ZERO, 0, *call[Call.WORDS :]
    if (count := len(arguments) // ArgumentField.WORDS) >= MAX_ARGUMENTS:
        return [word for call in calls for word in call]
    return [calls[0][Call.STEP], together, count, 0, *arguments]
