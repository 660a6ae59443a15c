"""Load and run mutated models with the JIT. A crash, a hang or any error but a plain refusal is a fault.

    python tests/reliability/fuzz.py --models 50000 --seed 0

Model i has the number SEED + i, so `--models 1 --seed N --save FILE` repeats a fault and keeps its model.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.fuzzing.seeds import kernel_seeds, node_seeds, random_seeds
from support.fuzzing.trials import Outcome, fuzz, variant


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, help="where to write the first model")
    arguments = parser.parse_args()
    seeds = [*[node_seeds()] * 3, *[kernel_seeds()] * 2, random_seeds()]
    if arguments.save:
        arguments.save.write_bytes(variant(seeds, arguments.seed)[0])
    outcomes = fuzz(seeds, range(arguments.seed, arguments.seed + arguments.models))
    for outcome in sorted(outcomes):
        print(f"{outcomes[outcome]:8} {outcome.name.lower().replace('_', ' ')}")
    return Outcome.FAULT in outcomes


if __name__ == "__main__":
    sys.exit(main())
