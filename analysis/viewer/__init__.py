"""`mvs-view`: a slide, its stain and its cells in the browser."""
