"""The stain as a file: writing it in any order, its metadata, and reading it back."""
