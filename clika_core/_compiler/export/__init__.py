"""Writes a partition as an ONNX model, for a backend that hands it to another compiler."""
