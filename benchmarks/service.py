"""Throughput under load, beside ONNX Runtime: python service.py [MODEL/WORKLOAD]

Each measurement has a process of its own. The engines take turns, and the table has the median of the rounds.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack

from compare import ENGINES, ZOO

CORES = len(os.sched_getaffinity(0))
SPAWN = multiprocessing.get_context("spawn")
#: Callers, threads for one run, and other processes that keep a core busy.
LOADS = {
    "1 caller": (1, CORES, 0),
    "8 callers": (8, CORES, 0),
    "1 caller, 4 threads a core": (1, 4 * CORES, 0),
    "1 caller, a busy neighbour": (1, CORES, 1),
    "8 callers, a busy neighbour": (8, CORES, 1),
}


def measure(engine, workload, callers, threads, seconds):
    """Runs a second, and then the share of a core that the process uses while nobody calls."""
    import numpy as np

    run, feeds = ENGINES[engine](str(workload.with_name("model.onnx")), threads, "cpu"), dict(np.load(workload))

    def call_until(end):
        count = 0
        while time.perf_counter() < end:
            run(feeds)
            count += 1
        return count

    def throughput(duration):
        start = time.perf_counter()
        return sum(pool.map(call_until, [start + duration] * callers)) / (time.perf_counter() - start)

    with ThreadPoolExecutor(callers) as pool:
        throughput(seconds / 4)
        rate = throughput(seconds)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.5)
    return rate, (time.process_time() - before) / 0.5


def spin():
    while True:
        pass


def under_load(engine, workload, load, seconds):
    callers, threads, neighbours = load
    with ExitStack() as stack:
        for _ in range(neighbours):
            neighbour = SPAWN.Process(target=spin, daemon=True)
            neighbour.start()
            stack.callback(neighbour.kill)
        process = stack.enter_context(ProcessPoolExecutor(1, SPAWN))
        return process.submit(measure, engine, workload, callers, threads, seconds).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="?", default="minilm/1x128")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    workload, engines = ZOO / f"{arguments.workload}.npz", ("clika", "onnxruntime")
    idle = dict.fromkeys(engines, 0.0)
    print(f"| Runs a second on {CORES} cores | clika | ONNX Runtime | ratio |\n|---|---|---|---|")
    for name, load in LOADS.items():
        rates = {engine: [] for engine in engines}
        for engine in engines * arguments.rounds:
            rate, share = under_load(engine, workload, load, arguments.seconds)
            rates[engine].append(rate)
            idle[engine] = max(idle[engine], share)
        ours, theirs = map(statistics.median, rates.values())
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)
    print(f"| idle, most of a core used | {idle['clika']:.2%} | {idle['onnxruntime']:.2%} | |")


if __name__ == "__main__":
    main()
