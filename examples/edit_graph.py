"""Build a small classifier, then edit it so that it takes raw pixels and also gives the label.

python examples/edit_graph.py [OUTPUT.onnx]
"""

import sys
from pathlib import Path

import numpy as np

import clika_core as clika

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 64), np.uint8)


def build() -> clika.OnnxModel:
    rng = np.random.default_rng(1)
    graph = clika.Graph("classifier")
    features = graph.add_input("features", np.float32, ["batch", 64])
    first = graph.add_initializer("first", rng.standard_normal((64, 32), np.float32))
    second = graph.add_initializer("second", rng.standard_normal((32, 10), np.float32))
    hidden = graph.append_node("Relu", graph.append_node("MatMul", [features, first]))
    graph.register_output(graph.append_node("MatMul", [hidden, second]), name="logits")
    return clika.OnnxModel.from_graph(graph)


def take_pixels(graph: clika.Graph) -> None:
    """Move the preprocessing into the model: the new input is bytes, and the old one goes."""
    pixels = graph.add_input("pixels", np.uint8, ["batch", 64])
    floats = graph.prepend_node("Cast", [pixels], to=np.float32)
    scaled = graph.append_node("Div", [floats, graph.add_initializer("white", np.float32(255))])
    graph.value("features").replace_all_uses_with(scaled.outputs[0])  # Compiling and saving sort the nodes.
    graph.erase_input(0)


def main(path: Path) -> None:
    model = build()
    take_pixels(model.graph)
    model.graph.register_output(model.graph.append_node("ArgMax", ["logits"], axis=1, keepdims=0), name="label")
    model.metadata["input"] = "8x8 grey pixels, 0 to 255"
    model.save(path)

    with clika.load(path) as graph:
        print(*graph.inputs(), "->", *graph.outputs())
        _, labels = graph.run([PIXELS])
        print(labels)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "edited.onnx"))
