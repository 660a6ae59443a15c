"""From an ONNX graph to a plan: normalise, infer, place, partition, order."""
