"""Modules over the kernels. They know nothing of calibration or of any one architecture."""
