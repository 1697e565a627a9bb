"""Filling small holes and specks in low-resolution logits."""

import torch
from torch import Tensor

from freesam.kernels import dispatch


def filled(
    logits: Tensor, threshold: float, hole_area: float, speck_area: float, margin: float = 10.0
) -> Tensor:
    """Logits [..., h, w] without regions of at most these areas off and on the masks. A corner connects.

    Holes and specks are both found in the logits as given. A filled logit lies `margin` past the threshold.
    """
    result = logits
    for most, side, sign in ((hole_area, torch.le, 1), (speck_area, torch.gt, -1)):
        if most > 0 and logits.numel():
            small = dispatch.backend(logits.device).small_regions(side(logits, threshold), most)
            result = result.masked_fill(small, threshold + sign * margin)
    return result
