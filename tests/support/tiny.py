"""A miniature random SAM, so that most tests take milliseconds."""

from functools import partial

import torch
from segment_anything.modeling import ImageEncoderViT, MaskDecoder, PromptEncoder, Sam, TwoWayTransformer


def tiny_sam(seed=0, multimask_outputs=3, **overrides):
    """A seeded stock fp32 Sam. `overrides` are arguments of ImageEncoderViT.

    By default an 8 x 8 grid, 2 heads of 64, a block of 3 x 3 windows (which need padding) and a global one.
    """
    encoder = {
        "img_size": 128,
        "patch_size": 16,
        "embed_dim": 128,
        "depth": 2,
        "num_heads": 2,
        "out_chans": 32,
        "window_size": 3,
        "global_attn_indexes": (1,),
        "use_rel_pos": True,
        "norm_layer": partial(torch.nn.LayerNorm, eps=1e-6),
    } | overrides
    size, channels = encoder["img_size"], encoder["out_chans"]
    grid = size // encoder["patch_size"]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        sam = Sam(
            ImageEncoderViT(**encoder),
            PromptEncoder(channels, (grid, grid), (size, size), mask_in_chans=16),
            MaskDecoder(
                transformer_dim=channels,
                transformer=TwoWayTransformer(depth=2, embedding_dim=channels, num_heads=8, mlp_dim=64),
                num_multimask_outputs=multimask_outputs,
                iou_head_hidden_dim=32,
            ),
        )
        # Stock starts these at 0 or 1, which would hide a kernel that ignores them.
        for name, parameter in sam.image_encoder.named_parameters():
            if "rel_pos" in name or name == "pos_embed" or ".norm" in name:
                parameter.data += 0.1 * torch.randn_like(parameter)
    return sam.eval()


def decisive_sam(seed=0, **overrides):
    """`tiny_sam` with the steep logits and high scores of a trained model. Its masks are still noise."""
    sam = tiny_sam(seed, **overrides)
    for mlp in sam.mask_decoder.output_hypernetworks_mlps:
        mlp.layers[-1].weight.data *= 4096
        mlp.layers[-1].bias.data *= 4096
    sam.mask_decoder.iou_prediction_head.layers[-1].bias.data += 1
    return sam
