"""SAM 1: segment-anything's model, with its image encoder on our layers."""

from freesam.models.sam.modules import FusedImageEncoder, FusedSam

__all__ = ["FusedImageEncoder", "FusedSam"]
