"""The names of `sam2.utils.misc`."""

from torch import Tensor

from freesam.tracking.holes import without_holes

__all__ = ["fill_holes_in_mask_scores"]


def fill_holes_in_mask_scores(mask: Tensor, max_area: int) -> Tensor:
    """Logits [..., h, w] in which each background region of at most this many pixels has become 0.1."""
    return without_holes(mask, max_area)
