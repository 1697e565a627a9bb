"""Meta's own SAM 2 with the weights of ours, to measure against. Importing this needs the `sam2` package."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from sam2.automatic_mask_generator import SAM2AutomaticMaskGenerator
from sam2.build_sam import build_sam2, build_sam2_video_predictor
from sam2.sam2_image_predictor import SAM2ImagePredictor
from scipy import ndimage
from torch import Tensor, nn

from freesam.models.sam2.hiera import HieraShape
from freesam.models.sam2.layouts import from_metas_names
from freesam.models.sam2.model import Sam2

CONFIG = "configs/sam2.1/sam2.1_hiera_t.yaml"


def overrides_for(shape: HieraShape) -> list[str]:
    """Those that turn the tiny model's config into this shape's."""
    trunk = {
        "embed_dim": shape.width,
        "num_heads": shape.heads,
        "stages": list(shape.stages),
        "window_spec": list(shape.windows),
        "global_att_blocks": list(shape.global_blocks),
        "window_pos_embed_bkg_spatial_size": [shape.position_side] * 2,
    }
    overrides = [f"++model.image_encoder.trunk.{name}={value}" for name, value in trunk.items()]
    overrides += [
        f"++model.image_size={shape.image_size}",
        f"++model.image_encoder.neck.backbone_channel_list={[shape.width << n for n in (3, 2, 1, 0)]}",
    ]
    return overrides


def untrained(
    shape: HieraShape,
    config: str = CONFIG,
    *,
    video: bool = False,
    settings: Sequence[str] = (),
    **options: Any,
) -> Any:
    """Meta's model or video predictor on the CPU, with its own random weights.

    settings, options: further overrides and keywords for its builder.
    """
    build = build_sam2_video_predictor if video else build_sam2
    model = build(config, device="cpu", hydra_overrides_extra=[*overrides_for(shape), *settings], **options)
    if video and not options.get("vos_optimized"):
        # Without autocast it fails on bf16 memories, unless an fp32 pointer happens to widen them.
        model.memory_attention.register_forward_pre_hook(
            lambda _, args, named: (args, named | {"memory": named["memory"].float()}), with_kwargs=True
        )
    return model


def metas_model(model: Sam2, config: str = CONFIG, **options: Any) -> Any:
    """Meta's model on the CPU, with a copy of the weights of our fp32 one, which must have every tensor.

    config: a tiny model's, of the same version (2.0 or 2.1) as `model`.
    """
    with torch.random.fork_rng(devices=[]):
        theirs, tensors = untrained(model.image_encoder.shape, config, **options), model.state_dict()
    names = from_metas_names({name: name for name in theirs.state_dict()})
    if odd := names.keys() ^ tensors.keys():
        raise ValueError(f"this is not a whole float model of {config}: only one of the two has {min(odd)}")
    theirs.load_state_dict({their_name: tensors[name] for name, their_name in names.items()})
    return theirs


class MetasEncoder(nn.Module):
    """The part of Meta's model that does the work of our encoder: images to three levels, finest first."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.img_size = model, model.image_size

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.model.forward_image(images)["backbone_fpn"])


def _working(kind: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    """Meta's predictor needs `torch.jit.script`, which torch has dropped, and assumes 1024 pixels."""
    with mock.patch.object(torch.jit, "script", lambda module: module, create=True):
        made = kind(model, *arguments, **options)
    getattr(made, "predictor", made)._bb_feat_sizes = [(model.image_size // n,) * 2 for n in (4, 8, 16)]
    return made


metas_predictor = partial(_working, SAM2ImagePredictor)
metas_generator = partial(_working, SAM2AutomaticMaskGenerator)


def connected_components(masks: Tensor) -> tuple[Tensor, Tensor]:
    """What Meta's CUDA extension gives for [N, 1, H, W]: each pixel's region, and that region's area."""
    labels = np.stack([ndimage.label(mask[0].cpu(), np.ones((3, 3)))[0] for mask in masks])[:, None]
    areas = np.stack([np.bincount(one.ravel())[one] * (one > 0) for one in labels])
    return torch.from_numpy(labels).to(masks.device), torch.from_numpy(areas).to(masks.device)
