"""A miniature random SAM 2 that needs no `sam2` package. To load its checkpoint, add TINY to SIZES."""

import torch

from freesam.models.sam2.hiera import HieraShape
from freesam.models.sam2.read import untrained

TINY = HieraShape(128, 16, 1, (1, 1, 2, 1), (8, 4, 6, 3), (3,), 5, channels=32)


def tiny_sam2(shape=TINY, seed=0):
    """Its decoder has norms that do something and attention that is not flat, so that faults show."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = untrained(shape)
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name == "no_mem_embed":
                parameter.data += 0.2 * torch.randn_like(parameter)
            elif "q_proj" in name or "k_proj" in name:
                parameter.data *= 2
            elif name.startswith("image_encoder"):
                parameter.data *= 5
    return model


def decisive_sam2(shape=TINY, seed=0):
    """`tiny_sam2` with the steep logits and high scores of a trained model. Its masks are still noise."""
    model = tiny_sam2(shape, seed)
    for mlp in model.sam_mask_decoder.output_hypernetworks_mlps:
        mlp.layers[-1].weight.data *= 256
        mlp.layers[-1].bias.data *= 256
    model.sam_mask_decoder.iou_prediction_head.layers[-1].bias.data += 3
    return model
