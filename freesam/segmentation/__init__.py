"""Prompted, automatic and tiled masks of one image, for any family."""
