"""The resize kernels' calls on a photograph, for the compile check."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from freesam.kernels.cuda import resize


def resize_workloads(device: str) -> dict[str, Callable[[], object]]:
    """By label, a call. Between them they launch every variant."""
    pixels, size = np.zeros((1200, 1800, 3), np.uint8), (683, 1024)
    mean, std = torch.ones(2, 3, 1, 1, device=device)
    return {
        "resize": partial(resize.resize, pixels, size, torch.device(device)),
        "resize, normalise and pad": partial(resize.encoder_input, [pixels], [size], mean, std, 1024),
        "stretch and normalise": partial(resize.stretch, pixels, mean, std, 1024),
    }
