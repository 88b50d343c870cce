"""Running a model over an image: the block plan, the pipeline, blending and the back ends."""
