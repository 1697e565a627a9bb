"""The built-in calibration image."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

_SIDE = 1024
_SHAPES = 1500


def synthetic_image(height: int, width: int) -> Tensor:
    """Overlapping shapes with sizes by a power law, as fp32 [3, height, width] from 0 to 255.

    Such "dead leaves" share a photograph's edges and spectrum, and calibrate as well as one does without
    favouring any subject.
    """
    random = np.random.RandomState(0)  # the one generator whose stream NumPy promises never to change
    canvas = Image.new("RGB", (_SIDE, _SIDE), (120, 120, 120))
    pen = ImageDraw.Draw(canvas)
    for radius in np.sort(np.minimum(8 * random.rand(_SHAPES) ** -0.6, 400))[::-1]:
        centre, half = random.rand(2) * _SIDE, radius * np.exp(random.normal(0, 0.4, 2))
        colour = np.clip(random.rand() * 255 + random.normal(0, 40, 3), 0, 255).astype(int)
        draw = pen.ellipse if random.rand() < 0.5 else pen.rectangle
        draw([*(centre - half), *(centre + half)], fill=tuple(colour.tolist()))
    shown = canvas.crop((0, 0, _SIDE * width // max(height, width), _SIDE * height // max(height, width)))
    pixels = np.asarray(shown.resize((width, height), Image.Resampling.BILINEAR))
    noisy = np.clip(pixels + random.normal(0, 4, pixels.shape), 0, 255)
    return torch.from_numpy(noisy).float().permute(2, 0, 1)
