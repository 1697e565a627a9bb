"""`segment_anything.utils` under freesam's name. The functions and classes are segment-anything's own."""

# freesam.stock comes first: it imports segment-anything without torchvision.
from freesam import stock  # noqa: F401
from freesam.utils import amg, onnx, transforms

__all__ = ["amg", "onnx", "transforms"]
