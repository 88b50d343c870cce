"""The back end `torch`."""
