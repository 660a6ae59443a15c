"""Time what surrounds the kernels, at one thread: python overheads.py [loop] [append] [bound] [padding]

Each figure is a speed-up: over ONNX Runtime, or for `bound` over clika's own unbound run.
The exit status is 1 if a figure is under its goal, or if an answer differs.
"""

import argparse
import statistics
import sys
import time

import numpy as np
import onnx.parser
from compare import ZOO, distance, onnxruntime

import clika_core as clika

ROUNDS = 5
rng = np.random.default_rng(0)


def parse(text):
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18]>' + text).SerializeToString()


def speed_up(baseline, candidate, calls=1):
    def seconds(call):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return time.perf_counter() - start

    if (error := distance(candidate(), baseline())) > 1e-4:
        raise SystemExit(f"the answers differ by {error:.0e}")
    return statistics.median(seconds(baseline) / seconds(candidate) for _ in range(ROUNDS))


def over_onnxruntime(model, feeds):
    peer, graph = onnxruntime(model, 1, "cpu"), clika.load(model, threads=1)
    return speed_up(lambda: peer(feeds), lambda: graph.run(feeds))


def loop():
    """20,000 trips that each read one row by the counter."""
    model = parse("""g (int64 n, float[T,16] x, float[16] h0) => (float[16] h, float[T,16] all) {
        h, all = Loop(n, "", h0) <body = b (int64 i, bool c, float[16] h1) => (bool d, float[16] h2, float[16] y) {
            d = Identity(c)
            row = Gather(x, i)
            sum = Add(row, h1)
            h2 = Tanh(sum)
            y = Identity(h2)
        }>
    }""")
    x = rng.standard_normal((20_000, 16), np.float32)
    return over_onnxruntime(model, {"n": np.array(len(x)), "x": x, "h0": x[0]})


def append():
    """2,000 trips that each append to a sequence, as TorchScript exports a list."""
    model = parse("""g (int64 n, float[T,16] x) => (float[N] y) {
        none = SequenceEmpty()
        rows = Loop(n, "", none) <body = b (int64 i, bool c, seq(float[16]) s) => (bool d, seq(float[16]) t) {
            d = Identity(c)
            row = Gather(x, i)
            t = SequenceInsert(s, row)
        }>
        y = ConcatFromSequence <axis = 0> (rows)
    }""")
    x = rng.standard_normal((2000, 16), np.float32)
    return over_onnxruntime(model, {"n": np.array(len(x)), "x": x})


def bound():
    """61 small inputs and outputs, as a decoder has."""
    count = 61
    inputs, outputs = (", ".join(f"float[N] {side}{i}" for i in range(count)) for side in "xy")
    nodes = " ".join(f"y{i} = Neg(x{i})" for i in range(count))
    graph = clika.load(parse(f"g ({inputs}) => ({outputs}) {{ {nodes} }}"), threads=1)
    given = [rng.standard_normal(64, np.float32) for _ in range(count)]
    buffers = [np.empty_like(x) for x in given]
    return speed_up(lambda: graph.run(given), lambda: graph.run(given, buffers), calls=100)


def padding():
    """MiniLM on 32 texts of 8 to 128 tokens, most of them short, padded to the longest."""
    path = str(ZOO / "minilm/model.onnx")
    lengths = np.append(np.random.default_rng(0).lognormal(3.6, 0.6, 31).clip(8, 128).astype(int), 128)
    mask = (np.arange(128) < lengths[:, None]).astype(np.int64)
    ids = rng.integers(1000, 29000, mask.shape) * mask
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    peer, graph = onnxruntime(path, 1, "cpu"), clika.load(path, threads=1, padding_mask="attention_mask")
    is_real = mask[..., None].astype(np.float32)
    return speed_up(lambda: [peer(feeds)[0] * is_real], lambda: graph.run(feeds))


#: Each with the least speed-up that passes.
TASKS = {"loop": (loop, 3.0), "append": (append, 1.0), "bound": (bound, 0.5), "padding": (padding, 4.5)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(TASKS)}; all by default")
    names = parser.parse_args().tasks or list(TASKS)
    if unknown := set(names) - TASKS.keys():
        parser.error(f"no such task: {', '.join(sorted(unknown))}")
    missed = False
    for name in names:
        task, goal = TASKS[name]
        found = task()
        print(f"{name}: {found:.2f}x (goal {goal})")
        missed |= found < goal
    sys.exit(missed)


if __name__ == "__main__":
    main()
