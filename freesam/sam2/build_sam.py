"""The names of `sam2.build_sam`."""

import os
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from freesam.checkpoints.sources import Source
from freesam.errors import FreesamError
from freesam.loader import load_as, pick_device
from freesam.models.sam2.model import Sam2
from freesam.models.sam2.read import untrained
from freesam.models.sam2.sizes import SIZES, describe
from freesam.sam2.config import DECODER, STABILITY, read_config, shape_of, stated_in, with_overrides
from freesam.torch_state import torch_defaults

__all__ = ["build_sam2", "build_sam2_hf"]


@torch_defaults()
def build_sam2(
    config_file: str | os.PathLike[str] | None,
    ckpt_path: Source | None = None,
    device: str | torch.device | None = None,
    mode: str = "eval",
    hydra_overrides_extra: Iterable[str] = (),
    apply_postprocessing: bool = True,
    *,
    precision: str = "int8",
    **kwargs: Any,
) -> Sam2:
    """A SAM 2 whose image encoder runs on freesam's kernels. Other keywords are ignored, as by Meta's.

    config_file: a released config's name, a YAML file, or None to go by the checkpoint.
    ckpt_path: what `freesam.load` takes. Without it the model is untrained and fp32, for `load_state_dict`.
    device, precision: as for `freesam.load`.
    apply_postprocessing: whether the best candidate replaces a single mask that is not stable.
    """
    config = with_overrides(read_config(config_file), hydra_overrides_extra)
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


def build_sam2_hf(model_id: str, **kwargs: Any) -> Sam2:
    """A Hugging Face model such as `facebook/sam2.1-hiera-large`. The keywords are `build_sam2`'s."""
    return build_sam2(None, model_id, **kwargs)


def build_sam2_video_predictor(*args: Any, **kwargs: Any) -> NoReturn:
    """Only here so that a library which imports it beside `build_sam2` can still segment images."""
    raise FreesamError("freesam runs SAM 2 on images only: for video, use Meta's sam2 package")


build_sam2_video_predictor_hf = build_sam2_video_predictor
