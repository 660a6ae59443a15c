"""Compare the optimizer with onnxslim on the zoo: python optimize.py [MODEL ...]

Each optimized model is saved, held against onnx.checker, and run in ONNX Runtime beside the original.
The exit status is 1 if one is invalid, answers differently, or has over 5% more nodes than onnxslim leaves.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxslim
from compare import ZOO, onnxruntime

import clika_core as clika

TOLERANCE = 1e-4


def difference(original, optimized, workload):
    """The largest error in any output, relative to that output's largest element."""
    feeds = dict(np.load(workload))
    wanted, found = (onnxruntime(str(path), 1, "cpu")(feeds) for path in (original, optimized))
    errors = []
    for a, b in zip(wanted, found, strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        errors.append(np.abs(a - b).max() / np.abs(a).max() if a.shape == b.shape else np.inf)
    return np.max(errors)


def measure(folder):
    original = folder / "model.onnx"
    with tempfile.TemporaryDirectory() as scratch, clika.OnnxModel.open(original).compile() as graph:
        start = time.process_time()
        report = graph.optimize()
        seconds = time.process_time() - start
        optimized = Path(scratch, "model.onnx")
        clika.OnnxModel.from_graph(graph).save(optimized)
        onnx.checker.check_model(optimized, full_check=True)
        error = np.max([difference(original, optimized, workload) for workload in folder.glob("*.npz")])
    slimmed = sum(1 for _ in ir.from_proto(onnxslim.slim(onnx.load(original))).graph.all_nodes())
    print(f"| {folder.name} | {report.nodes_before} | {report.nodes_after} | {slimmed} | {seconds:.2f} | {error:.0e} |")
    return not report.failures and error <= TOLERANCE and report.nodes_after <= 1.05 * slimmed


def main(names):
    folders = [ZOO / name for name in names] or sorted(path.parent for path in ZOO.glob("*/model.onnx"))
    print("| model | nodes | optimized | onnxslim | CPU seconds | error |\n|---|---|---|---|---|---|")
    passed = [measure(folder) for folder in folders]
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
