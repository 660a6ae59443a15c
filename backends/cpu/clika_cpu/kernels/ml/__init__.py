"""The ai.onnx.ml operators: classical machine learning, as scikit-learn, XGBoost and LightGBM export it."""

import functools

from clika_cpu.kernels.registry import kernel

DOMAIN = "ai.onnx.ml"

ml_kernel = functools.partial(kernel, domain=DOMAIN)
