"""The operators that ONNX Runtime's optimizer, quantizer and model builder write into models."""

DOMAIN = "com.microsoft"
