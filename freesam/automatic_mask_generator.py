"""freesam's mask generator, in the module where segment-anything keeps its own."""

from freesam.automatic import SamAutomaticMaskGenerator

__all__ = ["SamAutomaticMaskGenerator"]
