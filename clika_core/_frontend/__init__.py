"""Everything that works on ONNX itself: reading, validating and writing files, and editing graphs."""
