"""Summarize runs of generate.py --json: python summarize_generation.py RUN.json ... [--chart FILE.svg]

Prints a Markdown table of tokens a second, in which each figure is the median of all the runs' rounds.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from generate import ENGINES, TASKS, median_rate, speedup
from summarize import chart


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    models = defaultdict(list)
    for path in args.runs:
        for model, rounds in json.loads(path.read_text()).items():
            models[model] += rounds
    print(f"| model | task | {' | '.join(ENGINES)} | speed-up |\n|---|---|{'--:|' * (len(ENGINES) + 1)}")
    for model, rounds in models.items():
        for task in TASKS:
            rates = " | ".join(f"{median_rate(rounds, engine, task):,.0f}" for engine in ENGINES)
            print(f"| {model} | {task} | {rates} | {speedup(rounds, task):.2f} |")
        mean = geometric_mean(speedup(rounds, task) for task in TASKS)
        print(f"| {model} | geometric mean |{' |' * len(ENGINES)} **{mean:.2f}** |")
    if args.chart:
        speedups = {f"{model} {task}": speedup(rounds, task) for model, rounds in models.items() for task in TASKS}
        chart(speedups, args.chart, "onnxruntime-genai and llama.cpp")


if __name__ == "__main__":
    main()
