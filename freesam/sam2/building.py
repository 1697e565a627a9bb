"""From a config and a checkpoint to a model, for Meta's builders."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from freesam.checkpoints.sources import Source
from freesam.errors import FreesamError
from freesam.loader import load_as, pick_device
from freesam.models.sam2.model import Sam2
from freesam.models.sam2.read import untrained
from freesam.models.sam2.sizes import SIZES, describe
from freesam.models.sam2.video.follower import HOLE_AREA
from freesam.sam2.config import (
    DECODER,
    STABILITY,
    VIDEO_FIXED,
    Config,
    read_config,
    require,
    shape_of,
    stated_in,
    with_overrides,
)
from freesam.sam2.video_model import SETTINGS
from freesam.torch_state import torch_defaults


@torch_defaults()
def model_from(
    config: Config,
    ckpt_path: Source | None,
    device: str | torch.device | None,
    mode: str,
    apply_postprocessing: bool,
    precision: str,
) -> Sam2:
    shape = shape_of(config)
    if ckpt_path is not None:
        # A released shape goes without saying, and so shares `load`'s cached conversion.
        stated = {} if shape in SIZES.values() else stated_in(config)
        model = load_as(ckpt_path, stated, device=device, precision=precision)
    elif shape is not None:
        model = untrained(shape).to(pick_device(device))
    else:
        raise FreesamError("give a config_file, a ckpt_path or both")
    if not isinstance(model, Sam2):
        raise FreesamError(f"{ckpt_path} is not a SAM 2: give it to freesam.load")
    if shape not in (None, found := model.image_encoder.shape):
        raise FreesamError(
            f"{ckpt_path}: asked for as {describe(shape or found)}, but it is {describe(found)}"
        )
    stability = {name: config.get(DECODER + name, default) for name, default in STABILITY.items()}
    if apply_postprocessing:  # which outranks the overrides, as in Meta's
        stability = STABILITY | {"dynamic_multimask_via_stability": True}
    vars(model.sam_mask_decoder).update(stability)
    return model.train(mode != "eval")


def read_video_model(
    config_file: str | os.PathLike[str] | None,
    ckpt_path: Source | None = None,
    device: str | torch.device | None = None,
    mode: str = "eval",
    hydra_overrides_extra: Iterable[str] = (),
    apply_postprocessing: bool = True,
    *,
    precision: str = "int8",
    **kwargs: Any,
) -> tuple[Sam2, dict[str, Any]]:
    """The model, and the video predictor's settings."""
    config = with_overrides(read_config(config_file), hydra_overrides_extra)
    require(config, VIDEO_FIXED)
    settings = {name: config[name] for name in SETTINGS if name in config}
    if apply_postprocessing:
        settings |= {"fill_hole_area": HOLE_AREA, "binarize_mask_from_pts_for_mem_enc": True}
    return model_from(config, ckpt_path, device, mode, apply_postprocessing, precision), settings
