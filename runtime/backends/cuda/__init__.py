"""NVIDIA's driver and JPEG decoder, for any back end."""
