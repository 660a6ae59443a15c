"""The operators of classical machine learning."""

DOMAIN = "ai.onnx.ml"
