"""The networks, and the weights that they can start from."""
