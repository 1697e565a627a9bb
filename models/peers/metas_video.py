"""Meta's video predictor on frames that are already decoded. Importing this needs the `sam2` package."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from sam2 import sam2_video_predictor
from torch.utils._pytree import tree_map_only

from freesam.kernels.backend import REFERENCE
from freesam.models.sam.architecture import pixel_statistics
from freesam.models.sam2.model import Sam2
from models.peers.metas_sam2 import metas_model

_compile: Any = torch.compile


def _compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`max-autotune` takes more than ten minutes. Without the copies, a CUDA graph's next run overwrites an
    output that is still needed, and torch raises."""
    fast = _compile(function, **options | {"mode": "reduce-overhead"})
    return lambda *args, **named: tree_map_only(torch.Tensor, torch.clone, fast(*args, **named))


def metas_video_predictor(model: Sam2, device: torch.device, *, compiled: bool = False) -> Any:
    """With the weights of our fp32 model. compiled: Meta's `vos_optimized`."""
    with mock.patch.object(torch, "compile", _compiled):
        return metas_model(model, video=True, vos_optimized=compiled).to(device)


def state_for(predictor: Any, frames: Sequence[np.ndarray]) -> dict[str, Any]:
    """`init_state`, with the frames resized as Meta's loader resizes a folder of JPEGs, and on the device."""
    side, (mean, std) = predictor.image_size, pixel_statistics(3).values()
    images = REFERENCE.encoder_input(frames, [(side, side)] * len(frames), mean, std, side, cubic=True)
    loaded = images.to(predictor.device), *frames[0].shape[:2]
    with mock.patch.object(sam2_video_predictor, "load_video_frames", return_value=loaded):
        return predictor.init_state(None)
