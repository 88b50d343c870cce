"""The back end `tensorrt`."""
