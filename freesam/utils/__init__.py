"""`segment_anything.utils` under freesam's name. The functions and classes are segment-anything's own."""

from freesam.utils import amg, onnx, transforms

__all__ = ["amg", "onnx", "transforms"]
