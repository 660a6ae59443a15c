"""Throughput under load, beside ONNX Runtime: python service.py [MODEL/WORKLOAD]

Each measurement has a process of its own. The engines take turns, and the table has the median of the rounds.
The last lines are about `run_async`: how long the event loop stalls under a burst of calls. `--burst` gives only those.
"""

import argparse
import asyncio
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


def measure_burst(workload, calls=1000):
    """The event loop's longest stall in seconds, and how many calls answered. A third are cancelled or time out."""
    import numpy as np

    import clika_core as clika

    graph, feeds = clika.load(workload.with_name("model.onnx")), dict(np.load(workload))
    expected, start = graph.run(feeds), time.perf_counter()
    graph.run(feeds)
    seconds_each = time.perf_counter() - start

    async def call(number):
        # Some are stopped while they wait, and some about when their turn comes.
        patience = None if number % 3 else number * seconds_each * 2 / 3
        options = clika.ExecutionOptions(timeout=patience) if patience is not None and number % 2 else None
        try:
            async with asyncio.timeout(None if options else patience):
                results = await graph.run_async(feeds, options=options)
        except TimeoutError:
            return False
        except clika.ClikaError as error:
            assert error.code is clika.Status.DEADLINE_EXCEEDED
            return False
        assert all(map(np.array_equal, results, expected))
        return True

    async def burst():
        answers, longest = asyncio.gather(*map(call, range(calls))), 0.0
        while not answers.done():
            before = time.perf_counter()
            await asyncio.sleep(0.001)
            longest = max(longest, time.perf_counter() - before)
        return longest, sum(answers.result())

    return asyncio.run(burst())


def report_bursts(workload, rounds):
    for _ in range(rounds):
        with ProcessPoolExecutor(1, SPAWN) as process:
            stall, answered = process.submit(measure_burst, workload).result()
        print(f"1,000 calls at once: {answered} answered, and the event loop's longest stall was {stall * 1e3:.0f} ms")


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


def report_loads(workload, rounds, seconds):
    engines = "clika", "onnxruntime"
    idle = dict.fromkeys(engines, 0.0)
    print(f"| Runs a second on {CORES} cores | clika | ONNX Runtime | ratio |\n|---|---|---|---|")
    for name, load in LOADS.items():
        rates = {engine: [] for engine in engines}
        for engine in engines * rounds:
            rate, share = under_load(engine, workload, load, seconds)
            rates[engine].append(rate)
            idle[engine] = max(idle[engine], share)
        ours, theirs = map(statistics.median, rates.values())
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)
    print(f"| idle, most of a core used | {idle['clika']:.2%} | {idle['onnxruntime']:.2%} | |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="?", default="minilm/1x128")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--burst", action="store_true")
    arguments = parser.parse_args()
    workload = ZOO / f"{arguments.workload}.npz"
    if not arguments.burst:
        report_loads(workload, arguments.rounds, arguments.seconds)
    report_bursts(workload, arguments.rounds)


if __name__ == "__main__":
    main()
