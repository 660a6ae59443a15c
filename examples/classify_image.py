"""Name what an image file shows, with a classifier that takes ImageNet's preprocessing, such as ResNet-50.

pip install ".[hub,image]"
python examples/classify_image.py resnet50.onnx cat.jpg
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import clika_core as clika

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def prepare(path, graph):
    """The middle of the image, normalized, in the size and layout that the graph takes."""
    channels_last = graph.executor.input_layout(0) is clika.Layout.NHWC
    dims = graph.inputs()[0].dims
    height, width = (size if size > 0 else 224 for size in (dims[1:3] if channels_last else dims[2:]))
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    middle = ImageOps.fit(upright, (width, height), bleed=1 / 16)
    batch = (np.asarray(middle, np.float32)[None] / 255 - MEAN) / DEVIATION
    return batch if channels_last else batch.transpose(0, 3, 1, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="an ONNX file, or hf://ORG/REPO/PATH.onnx")
    parser.add_argument("image")
    parser.add_argument("--config", help="a config.json whose id2label names the classes; by default, ImageNet's")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    config = Path(args.config or hf_hub_download("microsoft/resnet-50", "config.json"))
    labels = json.loads(config.read_text("utf-8"))["id2label"]
    with clika.load(args.model, args.device) as graph:
        logits = graph.run([prepare(args.image, graph)])[0].ravel()
    weights = np.exp(logits - logits.max())
    for index in np.argsort(-weights)[:5]:
        print(f"{weights[index] / weights.sum():6.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    main()
