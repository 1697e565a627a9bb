"""Turning a float model into one of ours: calibration and the int8 recipe."""
