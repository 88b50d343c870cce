"""Training pairs, the networks and the training loop."""
