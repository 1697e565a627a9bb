"""Meta's own SAM 2, as the oracle for ours. Importing this needs the `sam2` package."""

import torch

from freesam.models.sam2.hiera import HieraEncoder, HieraShape
from models.peers.metas_sam2 import (
    CONFIG,
    connected_components,
    metas_generator,
    metas_predictor,
    overrides_for,
    untrained,
)
from models.peers.metas_sam2 import metas_model as metas_copy_of

__all__ = ["connected_components", "metas_copy_of", "metas_generator", "metas_predictor", "overrides_for"]

# Windows of 14 and 7 overhang its last two grids, as in the released tiny model. Its heads have 24 channels.
MINIATURE = HieraShape(256, 24, 1, (1, 2, 3, 2), (8, 4, 14, 7), (4,), 7)


def metas_model(shape=MINIATURE, config=CONFIG, **options):
    """By default version 2.1, with seeded weights of a trained model's scale."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = untrained(shape, config, **options)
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
