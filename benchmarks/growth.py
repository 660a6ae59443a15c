"""How the time to load and run once grows with the nodes: python growth.py [KIND ...]"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.long_graphs import KINDS, long_graph

import clika_core as clika


def seconds(kind, count):
    source, x = long_graph(kind, count), np.arange(8, dtype=np.float32).reshape(2, 4)
    start = time.process_time()
    with clika.load(source) as graph:
        np.testing.assert_array_equal(graph.run([x])[0], x)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=", ".join(KINDS))
    parser.add_argument("--nodes", type=int, default=10_000, help="of the smaller graph; a multiple of four")
    args = parser.parse_args()
    print(f"| graph | {args.nodes:,} nodes, s | {10 * args.nodes:,} nodes, s | ratio |\n|---|--:|--:|--:|")
    for kind in args.kinds:
        seconds(kind, 200)  # Imports and the first kernels.
        small, large = seconds(kind, args.nodes), seconds(kind, 10 * args.nodes)
        print(f"| {kind} | {small:.1f} | {large:.1f} | {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
