"""SAM 2's sine position encoding."""

import math

import torch
from torch import Tensor


def sine_positions(width: int, side: int, device: torch.device) -> Tensor:
    """[width, side, side]: sines and cosines in turn, of Y in the first half of the channels, then of X."""
    steps = torch.arange(max(side, width), dtype=torch.float32, device=device)
    periods = 10000 ** (steps[: width // 4] * 4 / width)
    angles = 2 * math.pi * (steps[:side] + 1) / side / periods[:, None]
    waves = torch.stack([angles.sin(), angles.cos()], 1).flatten(0, 1)
    return torch.cat(torch.broadcast_tensors(waves[:, :, None], waves[:, None]))
