"""The part of `onnxruntime.transformers` that clients use at run time."""

from clika_core.ort.transformers import io_binding_helper

__all__ = ["io_binding_helper"]
