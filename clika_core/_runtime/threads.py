"""How many CPUs this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from clika_core._system import system


def available_cpus(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    return max(1, min([system.processor_count(), *map(math.ceil, _quotas(cgroups, membership))]))


def _quotas(cgroups: Path, membership: Path) -> Iterator[float]:
    """The CPU quota of this process's control group and of each one above it, in either cgroup version."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (cgroups / controllers / part for part in (own, *own.parents)):
                old_style = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
                fields = (_read(folder / "cpu.max") or old_style).split()
                if fields and fields[0].isdecimal():
                    yield int(fields[0]) / int(fields[1])


def _read(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""
