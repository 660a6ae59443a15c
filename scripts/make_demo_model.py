"""Train the model of `clika demo`, and save it with the digits that it has not seen. Needs scikit-learn.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the UCI Machine
Learning Repository, under CC BY 4.0, as scikit-learn ships it: 1,797 images of 8 x 8 pixels from 0 to 16.
"""

from pathlib import Path

import numpy as np
import onnx
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

FOLDER = Path(__file__).parent.parent / "clika_core/_cli/data"
CREDIT = "Optical Recognition of Handwritten Digits, E. Alpaydin and C. Kaynak, UCI ML Repository, CC BY 4.0"
HELD_OUT = 360
NETWORK = """
<ir_version: 8, opset_import: ["" : 17], producer_name: "clika">
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] probabilities) <float full_ink = {16}> {
    scaled = Div(image, full_ink)
    pixels = Flatten(scaled)
    sums = Gemm(pixels, weights0, bias0)
    hidden = Relu(sums)
    logits = Gemm(hidden, weights1, bias1)
    probabilities = Softmax(logits)
}
"""


def main():
    digits = load_digits()
    order = np.random.default_rng(1).permutation(len(digits.target))
    unseen, seen = order[:HELD_OUT], order[HELD_OUT:]
    network = MLPClassifier((64,), max_iter=1000, random_state=0).fit(digits.data[seen] / 16, digits.target[seen])

    model = onnx.parser.parse_model(NETWORK)
    for layer, (weights, bias) in enumerate(zip(network.coefs_, network.intercepts_, strict=True)):
        for name, array in (f"weights{layer}", weights), (f"bias{layer}", bias):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    onnx.helper.set_model_props(model, {"training_data": CREDIT})
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, FOLDER / "digits.onnx")

    images, labels = digits.images[unseen].astype(np.uint8), digits.target[unseen].astype(np.uint8)
    np.savez_compressed(FOLDER / "digits.npz", images=images, labels=labels, credit=CREDIT)
    print(f"{network.score(digits.data[unseen] / 16, labels):.1%} of {HELD_OUT} unseen digits are right")


if __name__ == "__main__":
    main()
