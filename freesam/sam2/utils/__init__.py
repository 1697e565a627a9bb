"""The names of `sam2.utils`."""
