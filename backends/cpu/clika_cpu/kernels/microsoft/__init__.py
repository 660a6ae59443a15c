"""The com.microsoft operators, which ONNX Runtime's optimizer, quantizer and model builder write into models."""

import functools

from clika_cpu.kernels.registry import kernel

DOMAIN = "com.microsoft"

microsoft_kernel = functools.partial(kernel, domain=DOMAIN)
