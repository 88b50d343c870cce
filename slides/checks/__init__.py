"""Whether a slide is what a model expects: its pixel size, its stain, and its likeness to the training data."""
