"""The names of `segment_anything.utils.onnx`."""

from segment_anything.utils.onnx import SamOnnxModel

__all__ = ["SamOnnxModel"]
