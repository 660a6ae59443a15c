"""`clika demo`."""

import time
from importlib import resources

import numpy as np

from clika_core._cli.console import duration, print_json, print_table, say, working
from clika_core._cli.options import AsJson, DeviceName
from clika_core._loading import load
from clika_core._types import Array

_SHOWN = 4
_SHADES = " .:+*#"
_FULL_INK = 16


def demo(device: DeviceName = "cpu", as_json: AsJson = False) -> None:
    """Read handwritten digits with a small trained model that comes with clika. It needs no network."""
    data = resources.files(__package__) / "data"
    with (data / "digits.npz").open("rb") as file, np.load(file) as examples:
        images, labels = examples["images"], examples["labels"]
    with working("Compiling"):
        graph = load((data / "digits.onnx").read_bytes(), device)
    with graph:
        feeds = {"image": images[:, None].astype(np.float32)}
        graph.run(feeds)
        start = time.perf_counter()
        (probabilities,) = graph.run(feeds)
        seconds, where = time.perf_counter() - start, str(graph.device)
    answers = probabilities.argmax(1)
    correct = int((answers == labels).sum())
    if as_json:
        print_json({"device": where, "images": len(labels), "correct": correct, "seconds": seconds})
        return
    captions = [f"reads {answers[i]} ({probabilities[i].max():.0%})" for i in range(_SHOWN)]
    print_table([""] * _SHOWN, [*zip(*map(_drawing, images[:_SHOWN]), strict=True), captions])
    say()
    say(f"{correct} of {len(labels)} digits that it was not trained on are right, in {duration(seconds)} on {where}.")
    say("Digits: E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0.")
    say("Next: clika run YOUR_MODEL.onnx")


def _drawing(image: Array) -> list[str]:
    shades = image.astype(int) * (len(_SHADES) - 1) // _FULL_INK
    return ["".join(2 * _SHADES[shade] for shade in row) for row in shades]
