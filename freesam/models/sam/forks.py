"""Calling the encoder and the decoder of segment-anything's forks, which are installed under its name.

In SAM-HQ and in Grounded-SAM's copy of it, the encoder gives `(embedding, intermediate features)`, and every
decoder takes those features and `hq_token_only`. Only the HQ decoder reads them.
"""

import inspect
from types import SimpleNamespace
from typing import Any

import torch
from segment_anything.modeling import ImageEncoderViT, MaskDecoder, Sam
from torch import Tensor, nn

from freesam.models.decoder.prompts import Prompts, moved


def _encoder_gives_tuple() -> bool:
    """Runs the installed `forward` on parts that do nothing, so it takes microseconds."""
    part: Any = nn.Identity()
    part.window_size = 0
    hollow = SimpleNamespace(patch_embed=part, pos_embed=None, blocks=[part], neck=part)
    try:
        return isinstance(ImageEncoderViT.forward(hollow, torch.empty(1, 1, 1, 1, device="cpu")), tuple)
    except Exception:  # a fork with other parts than SAM's
        return False


ENCODER_GIVES_TUPLE = _encoder_gives_tuple()


def is_hq(sam: Sam) -> bool:
    """Whether its decoder needs the encoder's intermediate features."""
    return hasattr(sam.mask_decoder, "hf_token")


def embed(sam: Sam, images: Tensor) -> tuple[Tensor, Any]:
    """The embeddings of normalised images, and the intermediate features or None."""
    encoder = sam.image_encoder
    if getattr(encoder, "runs_forks_forward", False) and not is_hq(sam):
        return encoder(images, embedding_only=True), None
    output = encoder(images)
    return (output[0], output[1]) if isinstance(output, tuple | list) else (output, None)


def run_decoder(
    sam: Sam, features: Tensor, prompts: Prompts, multimask_output: bool, hq: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Decode by the model's own modules."""
    move = Tensor.to if features.dtype == torch.float64 else moved
    points, labels, boxes, masks = (None if part is None else move(part, features.device) for part in prompts)
    sparse, dense = sam.prompt_encoder(
        points=None if points is None else (points, labels), boxes=boxes, masks=masks
    )
    if sparse.dtype == torch.float64:  # segment-anything starts it in torch's default dtype
        sparse = sparse.to(dense.dtype)
    taken = inspect.signature(sam.mask_decoder.forward).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):  # a wrapper
        taken = inspect.signature(MaskDecoder.forward).parameters
    extras = {"hq_token_only": False, "interm_embeddings": None} | hq
    return sam.mask_decoder(
        image_embeddings=features,
        image_pe=sam.prompt_encoder.get_dense_pe(),
        sparse_prompt_embeddings=sparse,
        dense_prompt_embeddings=dense,
        multimask_output=multimask_output,
        **{name: value for name, value in extras.items() if name in taken},
    )
