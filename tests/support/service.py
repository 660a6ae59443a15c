"""A small network whose steps are worth sharing among threads."""

import numpy as np
from support.runtime import model


def network(width=96):
    """Takes [N, width], and gives the same shape."""
    rng = np.random.default_rng(width)
    text = f"""(float[N,{width}] x) => (float[N,{width}] y) {{
        h = MatMul(x, up) a = Tanh(h) d = MatMul(a, down) r = Add(d, x) y = Softmax(r) }}"""
    up, down = (rng.standard_normal(shape, np.float32) / 8 for shape in ((width, 128), (128, width)))
    return model(text, up=up, down=down)


def batch(rows, width=96):
    return np.random.default_rng(rows).standard_normal((rows, width), np.float32)


def answer(graph, rows=64, width=96):
    """As bytes, since results must agree to the bit."""
    return graph.run([batch(rows, width)])[0].tobytes()
