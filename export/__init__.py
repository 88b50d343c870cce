"""Checkpoints rewritten for inference as ONNX files."""
