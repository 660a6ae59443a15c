"""Measure the memory of several processes that serve one model: python sharing.py [WORKLOAD] [--processes N]

The figure is their summed proportional set size, in which a page that N processes share counts 1/N for each.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from compare import REFERENCE, Worker, workloads


def proportional_megabytes(pid):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def serving_megabytes(engine, workload, processes):
    with tempfile.TemporaryDirectory() as cache, ExitStack() as stack:
        workers = []
        for _ in range(processes + 1):
            workers.append(worker := Worker(engine, workload, 2, "cpu", cache))
            stack.callback(worker.close)
            worker.ask()
        workers.pop(0).close()  # It only filled the cache.
        return sum(proportional_megabytes(worker.process.pid) for worker in workers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="smollm2/decode256")
    parser.add_argument("--processes", type=int, default=4)
    args = parser.parse_args()
    for workload in workloads([args.workload]):
        theirs, ours = (serving_megabytes(engine, workload, args.processes) for engine in (REFERENCE, "clika"))
        print(f"{REFERENCE} {theirs:.0f} MB, clika {ours:.0f} MB: {ours / theirs:.2f}")
