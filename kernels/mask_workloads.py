"""Each mask kernel's call at the shapes of an 1800 x 1200 photograph, for timing and the compile check."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from freesam.kernels.cuda import masks
from freesam.kernels.mask_frame import Frame, Place

FRAME = Frame(1024, (683, 1024), (1200, 1800))


def mask_workloads(device: str) -> dict[str, Callable[[], object]]:
    """The calls by name. None waits for the device, so that they work on `meta`."""
    coarse = 12 * torch.randn(2000, 1, 6, 6, device=device) - 10
    logits = F.interpolate(coarse, (256, 256), mode="bilinear")[:, 0]  # a few blobs in each
    return {
        "enlarge 3 masks": partial(masks.enlarge, logits[:3], FRAME, 0.0),
        "enlarge 3 masks to logits": partial(masks.enlarge, logits[:3], FRAME, None),
        "measure 2000 masks": partial(masks.measure, logits, FRAME, 0.0, 1.0),
        "measure half of them": partial(masks.measure, logits, FRAME, 0.0, 1.0, coarse[:, 0, 0, 0] > -10),
        "edges of 10 masks": partial(masks.edges, logits[:10], FRAME, 0.0, 1.0, Place(0, 0, 1200), 1 << 17),
    }
