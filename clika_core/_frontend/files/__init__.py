"""Reading and writing ONNX files, and the weights inside them."""
