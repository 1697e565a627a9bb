"""Meta's own SAM 2, as the oracle for ours. Importing this needs the `sam2` package."""

from functools import partial

import numpy as np
import pytest
import torch
from sam2.automatic_mask_generator import SAM2AutomaticMaskGenerator
from sam2.build_sam import build_sam2
from sam2.sam2_image_predictor import SAM2ImagePredictor
from scipy import ndimage

from freesam.models.sam2.hiera import HieraEncoder, HieraShape
from freesam.models.sam2.layouts import from_metas_names

# Windows of 14 and 7 overhang its last two grids, as in the released tiny model. Its heads have 24 channels.
MINIATURE = HieraShape(256, 24, 1, (1, 2, 3, 2), (8, 4, 14, 7), (4,), 7)
CONFIG = "configs/sam2.1/sam2.1_hiera_t.yaml"


def overrides_for(shape):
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


def metas_model(shape=MINIATURE, config=CONFIG, **options):
    """By default version 2.1, with seeded weights of a trained model's scale."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = build_sam2(config, device="cpu", hydra_overrides_extra=overrides_for(shape), **options)
        for weight in model.image_encoder.parameters():
            weight.data += 0.05 * torch.randn_like(weight) * (weight.ndim != 2)
    return model


def encoder_of(model, shape=MINIATURE):
    """Our fp32 encoder with the weights of Meta's model."""
    renames = ("mlp.layers.0", "mlp.lin1"), ("mlp.layers.1", "mlp.lin2"), (".conv.", ".")
    tensors = {}
    for name, tensor in model.image_encoder.state_dict().items():
        for theirs, ours in renames:
            name = name.replace(theirs, ours)
        tensors[name] = tensor.clone()
    for index in range(2):
        conv = getattr(model.sam_mask_decoder, f"conv_s{index}")
        tensors |= {name: x.clone() for name, x in conv.state_dict(prefix=f"neck.skips.{index}.").items()}
    encoder = HieraEncoder(shape)
    encoder.load_state_dict(tensors, assign=True)
    return encoder.eval()


def metas_copy_of(ours, config=CONFIG):
    """Meta's model with the weights of our fp32 one, which must have every tensor."""
    model, tensors = metas_model(ours.image_encoder.shape, config), ours.state_dict()
    names = from_metas_names({name: name for name in model.state_dict()})
    assert names.keys() == tensors.keys()
    model.load_state_dict({theirs: tensors[name] for name, theirs in names.items()})
    return model


def _working(kind, model, *arguments, **options):
    """Meta's predictor needs `torch.jit.script`, which torch has dropped, and assumes 1024 pixels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.jit, "script", lambda module: module, raising=False)
        made = kind(model, *arguments, **options)
    getattr(made, "predictor", made)._bb_feat_sizes = [(model.image_size // n,) * 2 for n in (4, 8, 16)]
    return made


metas_predictor = partial(_working, SAM2ImagePredictor)
metas_generator = partial(_working, SAM2AutomaticMaskGenerator)


def connected_components(masks):
    """What Meta's CUDA extension gives for [N, 1, H, W]: each pixel's region, and that region's area."""
    labels = np.stack([ndimage.label(mask[0].cpu(), np.ones((3, 3)))[0] for mask in masks])[:, None]
    areas = np.stack([np.bincount(one.ravel())[one] * (one > 0) for one in labels])
    return torch.from_numpy(labels), torch.from_numpy(areas)
