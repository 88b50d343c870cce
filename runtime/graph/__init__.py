"""Changes to an ONNX graph before it runs."""
