"""Check and time half-precision forms of zoo models: python half.py FOLDER [MODEL[/WORKLOAD] ...]

Each model is converted by ONNX Runtime's own tools, once, into FOLDER. Each form is timed beside its float32 source,
and the two take turns in one process. The errors are against ONNX Runtime:

- "own" is against the form's own weights and inputs, computed in float32. The exit status is 1 if it is past 3e-3.
- "source" is against the float32 source, so it includes what the converter rounded. "theirs" is the same for ONNX
  Runtime's run of the form.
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
    """The paths of the float32 source and of the half-precision form."""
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


def same_numbers_in_float32(path):
    """The serialized model with every float16 in it made float32."""
    model = onnx.load(path)
    graph, half, wide = model.graph, onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == half:
            array = onnx.numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == half:
            attribute.i = wide
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == half:
            value.type.tensor_type.elem_type = wide
    return model.SerializeToString()


def retyped(array, source, target):
    return array.astype(target) if array.dtype == source else array


def error_of(outputs, expected):
    return distance([retyped(y, np.float16, np.float32) for y in outputs], expected)


def measure(workload, source, path, threads, rounds):
    """The three errors, then the seconds that the source and the form take."""
    feeds = dict(np.load(workload))
    halves = {name: retyped(x, np.float32, np.float16) for name, x in feeds.items()}
    rounded = {name: retyped(x, np.float16, np.float32) for name, x in halves.items()}
    own = onnxruntime(same_numbers_in_float32(path), threads, "cpu")(rounded)
    expected = onnxruntime(str(source), threads, "cpu")(feeds)
    theirs = onnxruntime(str(path), threads, "cpu")(halves)
    with clika_core.load(path, threads=threads) as half:
        outputs = half.run(halves)
        errors = error_of(outputs, own), error_of(outputs, expected), error_of(theirs, expected)
        if not rounds:
            return errors, (np.nan, np.nan)
        with clika_core.load(source, threads=threads) as wide:
            wide.run(feeds)
            return errors, median_times([lambda: wide.run(feeds), lambda: half.run(halves)], rounds)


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
    print(
        f"{'workload':25}{'form':8}{'own':>9}{'source':>9}{'theirs':>9}{'float32 ms':>12}{'float16 ms':>12}{'ratio':>7}"
    )
    for workload in workloads(args.patterns):
        for form in args.forms.split(","):
            paths = built(workload.with_name("model.onnx"), form, args.folder)
            errors, (wide, half) = measure(workload, *paths, args.threads, args.rounds)
            row, figures = f"{workload.parent.name}/{workload.stem}", "".join(f"{error:9.1e}" for error in errors)
            print(f"{row:25}{form:8}{figures}{wide * 1e3:12.4g}{half * 1e3:12.4g}{half / wide:7.2f}", flush=True)
            failed |= errors[0] > TOLERANCE
    sys.exit(failed)


if __name__ == "__main__":
    main()
