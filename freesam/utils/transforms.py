"""The names of `segment_anything.utils.transforms`."""

from segment_anything.utils.transforms import ResizeLongestSide

__all__ = ["ResizeLongestSide"]
