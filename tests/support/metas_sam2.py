"""Meta's own SAM 2, as the oracle for ours. Importing this needs the `sam2` package."""

import torch
from sam2.build_sam import build_sam2

from freesam.models.sam2.hiera import HieraEncoder, HieraShape

# Windows of 14 and 7 overhang its last two grids, as in the released tiny model. Its heads have 24 channels.
MINIATURE = HieraShape(256, 24, 1, (1, 2, 3, 2), (8, 4, 14, 7), (4,), 7)


def metas_model(shape=MINIATURE):
    """Version 2.1, with seeded weights of a trained model's scale."""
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
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = build_sam2(
            "configs/sam2.1/sam2.1_hiera_t.yaml", device="cpu", hydra_overrides_extra=overrides
        )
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
