"""Run many random graphs against a float64 evaluation, and print a small reproducer for each failure.

    python tests/differential/soak.py --graphs 20000 --seed 0 --device cpu

Graph i has the seed SEED + i, so `--graphs 1 --seed N` repeats a failure. A crash costs one graph.
A third of the graphs are float16, and three in ten have outliers, zeros and fill values in their inputs.
"""

import argparse
import contextlib
import functools
import sys
import time
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.progress import track

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.differential.graphs import RECIPES, RandomGraph, check

from clika_core.conformance import Outcome, Settings
from clika_core.conformance._isolation import Child


def check_seed(seed, recipes, settings):
    check(RandomGraph.from_seed(seed, recipes), settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graphs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-failures", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no graph after this long")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-jit", action="store_true", help="on the CPU, test the numpy kernels")
    parser.add_argument("--plugin", action="append", default=[], help="a module with hooks to register")
    parser.add_argument("--recipe", action="append", default=[], choices=RECIPES, help="build from these only")
    arguments = parser.parse_args()
    settings = Settings(
        device=arguments.device, cpu_fallback=True, jit=not arguments.no_jit, plugins=arguments.plugin, timeout=600
    )
    outcomes, console = Counter(), Console(stderr=True)
    seeds = range(arguments.seed, arguments.seed + arguments.graphs)
    deadline = time.monotonic() + arguments.seconds
    with contextlib.closing(Child(settings)) as child:
        for seed in track(seeds, "graphs", console=console, transient=True, disable=not console.is_terminal):
            outcome, message = child.judge(functools.partial(check_seed, seed, arguments.recipe))
            outcomes[outcome] += 1
            if outcome is Outcome.CRASHED:
                message += f"\n{RandomGraph.from_seed(seed, arguments.recipe)}"
            if outcome is not Outcome.PASSED:
                print(f"## seed {seed}: {message}\n", flush=True)
            if outcomes.total() - outcomes[Outcome.PASSED] >= arguments.max_failures or time.monotonic() > deadline:
                break
    print(f"{outcomes[Outcome.PASSED]} of {outcomes.total()} graphs passed")
    return outcomes[Outcome.PASSED] != outcomes.total()


if __name__ == "__main__":
    sys.exit(main())
