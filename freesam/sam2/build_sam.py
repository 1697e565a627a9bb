"""The names of `sam2.build_sam`."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from freesam.checkpoints.sources import Source
from freesam.models.sam2.model import Sam2
from freesam.sam2.building import model_from, read_video_model
from freesam.sam2.config import read_config, with_overrides
from freesam.sam2.sam2_video_predictor import SAM2VideoPredictor

__all__ = ["build_sam2", "build_sam2_hf", "build_sam2_video_predictor", "build_sam2_video_predictor_hf"]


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
    return model_from(config, ckpt_path, device, mode, apply_postprocessing, precision)


def build_sam2_hf(model_id: str, **kwargs: Any) -> Sam2:
    """A Hugging Face model such as `facebook/sam2.1-hiera-large`. The keywords are `build_sam2`'s."""
    return build_sam2(None, model_id, **kwargs)


def build_sam2_video_predictor(
    config_file: str | os.PathLike[str] | None,
    ckpt_path: Source | None = None,
    device: str | torch.device | None = None,
    mode: str = "eval",
    hydra_overrides_extra: Iterable[str] = (),
    apply_postprocessing: bool = True,
    vos_optimized: bool = False,
    *,
    precision: str = "int8",
    **kwargs: Any,
) -> SAM2VideoPredictor:
    """As `build_sam2`. There is only the fast way, whatever `vos_optimized` says.

    apply_postprocessing: also fills small holes, and remembers a prompted frame's mask as a binary one.
    """
    given = config_file, ckpt_path, device, mode, hydra_overrides_extra, apply_postprocessing
    model, settings = read_video_model(*given, precision=precision)
    return SAM2VideoPredictor(model, **settings)


def build_sam2_video_predictor_hf(model_id: str, **kwargs: Any) -> SAM2VideoPredictor:
    """As `build_sam2_hf`."""
    return SAM2VideoPredictor.from_pretrained(model_id, **kwargs)
