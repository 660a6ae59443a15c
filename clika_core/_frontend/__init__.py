"""Everything that works on ONNX itself: reading and writing files, editing graphs, and the optimizer driver."""
