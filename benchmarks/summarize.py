"""Summarize runs of compare.py --json: python summarize.py RUN.json ... [--chart FILE.svg]

Prints a Markdown table in which each figure is the median of the runs. A speed-up is over the faster peer of that run.
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean, median

from compare import REFERENCE, speedup


def figures(runs, row, engine, peers):
    results = [run[row] for run in runs]
    working = [peer for peer in peers if isinstance(results[0][peer], dict)]

    def middle(name, key):
        return median(result[name][key] for result in results)

    return {
        "times": [f"{middle(name, 'ms'):.3g}" if name in (*working, engine) else "fails" for name in (*peers, engine)],
        "speedup": median(min(speedup(result, engine, peer) for peer in working) for result in results),
        "error": max(result[engine]["error"] for result in results),
        "extra": [middle(engine, key) - middle(REFERENCE, key) for key in ("cold_s", "warm_s", "peak_mb")],
        "warm_share": middle(engine, "warm_s") / middle(REFERENCE, "warm_s"),
    }


def chart(speedups, path, peers="ONNX Runtime and OpenVINO"):
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "clika", "font.size": 9})
    rows = sorted(speedups, key=speedups.get)
    figure, axes = pyplot.subplots(figsize=(6.5, 0.27 * len(rows) + 0.7), layout="constrained")
    axes.bar_label(axes.barh(rows, [speedups[row] for row in rows], color="#3b6fb6"), fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"speed-up over the faster of {peers}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.08, y=0.01)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--engine", default="clika")
    parser.add_argument("--peers", default=f"{REFERENCE},openvino")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    runs, peers = [json.loads(path.read_text()) for path in args.runs], args.peers.split(",")
    table = {row: figures(runs, row, args.engine, peers) for row in runs[0]}
    columns = ["workload", *(f"{name}, ms" for name in (*peers, args.engine)), "speed-up", "error"]
    columns += ["cold start, s", "warm start, s", "memory, MB"]
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    for row, found in table.items():
        cold, warm, memory = found["extra"]
        cells = [row, *found["times"], f"{found['speedup']:.2f}", f"{found['error']:.0e}"]
        print(f"| {' | '.join(cells)} | {cold:+.1f} | {warm:+.2f} | {memory:+.0f} |")
    speedups = {row: found["speedup"] for row, found in table.items()}
    print(f"\ngeometric mean {geometric_mean(speedups.values()):.2f}")
    warm_share = geometric_mean(found["warm_share"] for found in table.values())
    print(f"a warm start takes {warm_share:.2f} of {REFERENCE}'s, on geometric mean")
    if args.chart:
        chart(speedups, args.chart)


if __name__ == "__main__":
    main()
