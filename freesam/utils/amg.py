"""The names of `segment_anything.utils.amg`."""

from segment_anything.utils.amg import *  # noqa: F403

__all__ = [name for name in dir() if getattr(globals()[name], "__module__", "").startswith("segment_")]
