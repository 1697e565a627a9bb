"""Other libraries' tensor names, turned into segment-anything's."""

import re

from freesam.checkpoints.prefixes import add_tensor, model_tensors
from freesam.checkpoints.tensors import Tensors

_PARTS = ("image_encoder.", "vision_encoder.", "prompt_encoder.", "mask_decoder.", "pixel_")
_ENCODER = re.compile(r"(.*\.)?(image|vision)_encoder\.")
_ALIAS = re.compile(r"(^|\.)peft_blocks\.")  # micro-sam lists its adapted layers a second time
_POSITIONS = "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix"
_HEAD = r"(iou_prediction_head|output_hypernetworks_mlps\.\d+|pred_obj_score_head|obj_ptr_proj)"

# transformers' names in the prompt encoder and the mask decoder, of SAM 2 as well.
HEAD_NAMES: list[tuple[str, str]] = [
    (r"^(shared_image_embedding|prompt_encoder\.shared_embedding)\.positional_embedding", _POSITIONS),
    (r"\.point_embed\.", ".point_embeddings."),
    (r"mask_embed\.conv1", "mask_downscaling.0"),
    (r"mask_embed\.layer_norm1", "mask_downscaling.1"),
    (r"mask_embed\.conv2", "mask_downscaling.3"),
    (r"mask_embed\.layer_norm2", "mask_downscaling.4"),
    (r"mask_embed\.conv3", "mask_downscaling.6"),
    (r"upscale_conv1", "output_upscaling.0"),
    (r"upscale_layer_norm", "output_upscaling.1"),
    (r"upscale_conv2", "output_upscaling.3"),
    (r"\.layer_norm", ".norm"),
    (_HEAD + r"\.layers\.0", r"\1.layers.1"),
    (_HEAD + r"\.proj_in", r"\1.layers.0"),
    (_HEAD + r"\.proj_out", r"\1.layers.2"),
]
_FROM_TRANSFORMERS = [
    (r"^vision_encoder\.layers\.", "image_encoder.blocks."),
    (r"^vision_encoder\.", "image_encoder."),
    (r"patch_embed\.projection", "patch_embed.proj"),
    (r"neck\.conv1", "neck.0"),
    (r"neck\.layer_norm1", "neck.1"),
    (r"neck\.conv2", "neck.2"),
    (r"neck\.layer_norm2", "neck.3"),
    *HEAD_NAMES,
]


def to_stock_names(tensors: Tensors) -> Tensors:
    """The SAM's tensors under segment-anything's names."""
    tensors = {name: tensor for name, tensor in tensors.items() if not _ALIAS.search(name)}
    tensors = model_tensors(tensors, _ENCODER, _PARTS)
    return renamed(tensors, _FROM_TRANSFORMERS if "vision_encoder.pos_embed" in tensors else [])


def renamed(tensors: Tensors, rules: list[tuple[str, str]]) -> Tensors:
    """Each name goes through every rule in turn: a pattern, and its replacement."""
    result: Tensors = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        add_tensor(result, name, tensor)  # transformers may store the positional matrix twice
    return result
