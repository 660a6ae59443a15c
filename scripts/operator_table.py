"""Writes the table of docs/operators.md from the operators' records and the CPU's kernels."""

import inspect
from pathlib import Path

from clika_core.backend import Kernel
from clika_core.ops._catalog import built_in
from clika_cpu.kernels import all_kernels

PAGE = Path(__file__).parents[1] / "docs/operators.md"
# Nodes of the first domain are refused, and only the compiler writes those of the second.
UNLISTED_DOMAINS = ("com.microsoft.nchwc", "clika.")
HEADER = "| operator | family | shape rule | lowering |\n| --- | --- | --- | --- |\n"


def family_of(kernel: Kernel) -> str:
    """The module that defines the kernel, below `clika_cpu.kernels`."""
    function = inspect.unwrap(getattr(kernel.function, "func", kernel.function))
    return function.__module__.removeprefix("clika_cpu.kernels.")


def table() -> str:
    records = built_in()
    families = {kernel.operator: family_of(kernel) for kernel in all_kernels()}
    rows = []
    names = {name for name in (*families, *records) if not name.startswith(UNLISTED_DOMAINS)}
    for name in sorted(names, key=lambda name: name.rpartition(".")):
        record = records.get(name)
        parts = (record.shape, record.lower) if record else (None, None)
        cells = [name, families.get(name, "upgraded to another operator"), *("yes" if part else "" for part in parts)]
        rows.append(f"| {' | '.join(cells)} |\n")
    return HEADER + "".join(rows)


def updated(page: str) -> str:
    """The page with its table replaced. The table ends at an empty line, or with the page."""
    before, _, rest = page.partition(HEADER)
    after = rest.partition("\n\n")[2]
    return before + table() + (f"\n{after}" if after else "")


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
