"""Check and time half-precision forms of zoo models: python half.py FOLDER [MODEL[/WORKLOAD] ...]

Each model is converted by ONNX Runtime's own tools, once, into FOLDER. Each form is held against the same weights
computed in float32, by ONNX Runtime, and is timed beside that float32 twin on clika. The two take turns in one process.
The exit status is 1 if an error is past the tolerance.
"""

import argparse
import logging
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnx
from compare import distance, onnxruntime, workloads

import clika_core

TOLERANCE = 3e-3
FORMS = ("fp16", "q4f16", "bnb4")


def to_float16(model):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(convert_float_to_float16(model, keep_io_types=False))
    converted.topological_sort()  # The converter appends its Casts.
    return converted.model


def quantized(model, form):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    if form == "q4f16":
        quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)
    else:
        quantizer = MatMulBnb4Quantizer(model, MatMulBnb4Quantizer.NF4, block_size=64)
    logging.disable(logging.INFO)
    quantizer.process()
    return quantizer.model.model


def built(source, form, folder):
    """The paths of the float32 twin and of the half-precision form."""
    path = folder / f"{source.parent.name}_{form}.onnx"
    twin = source if form == "fp16" else path.with_stem(f"{path.stem}_float32")
    if not path.exists():
        model = onnx.load(source)
        if form != "fp16":
            model = quantized(model, form)
            onnx.save(model, twin)
        onnx.save(to_float16(model), path)
    return twin, path


def median_times(runs, rounds):
    """Seconds for each of `runs`, which take turns."""
    times = [[] for _ in runs]
    for _ in range(rounds):
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


def measure(workload, twin, path, threads, rounds):
    """The form's error, and the seconds that the twin and the form take."""
    feeds = dict(np.load(workload))
    halves = {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in feeds.items()}
    expected = onnxruntime(str(twin), threads, "cpu")(feeds)
    with clika_core.load(path, threads=threads) as half:
        outputs = [y.astype(np.float32) if y.dtype == np.float16 else y for y in half.run(halves)]
        if not rounds:
            return distance(outputs, expected), np.nan, np.nan
        with clika_core.load(twin, threads=threads) as wide:
            wide.run(feeds)
            times = median_times([lambda: wide.run(feeds), lambda: half.run(halves)], rounds)
    return distance(outputs, expected), *times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the converted models are kept")
    parser.add_argument("patterns", nargs="*", default=["minilm", "smollm2"])
    parser.add_argument("--forms", default=",".join(FORMS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21, help="0 checks without timing")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    failed = False
    print(f"{'workload':25}{'form':8}{'error':>8}{'float32 ms':>12}{'float16 ms':>12}{'ratio':>7}")
    for workload in workloads(args.patterns):
        for form in args.forms.split(","):
            paths = built(workload.with_name("model.onnx"), form, args.folder)
            error, wide, half = measure(workload, *paths, args.threads, args.rounds)
            row = f"{workload.parent.name}/{workload.stem}"
            print(f"{row:25}{form:8}{error:8.1e}{wide * 1e3:12.4g}{half * 1e3:12.4g}{half / wide:7.2f}", flush=True)
            failed |= error > TOLERANCE
    sys.exit(failed)


if __name__ == "__main__":
    main()
