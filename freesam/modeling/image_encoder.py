"""The names of `segment_anything.modeling.image_encoder`."""

from segment_anything.modeling.image_encoder import *  # noqa: F403

__all__ = [name for name in dir() if getattr(globals()[name], "__module__", "").startswith("segment_")]
