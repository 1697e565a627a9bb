"""The kernels of SAM 2's memory. None is compiled for a number of objects, or of memories."""
