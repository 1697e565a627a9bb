"""SAM 2's tensor names: transformers' turned into Meta's, and Meta's into ours."""

import re

from freesam.checkpoints.prefixes import add_tensor, model_tensors
from freesam.checkpoints.tensors import Tensors
from freesam.models.sam.layouts import HEAD_NAMES, renamed

ENCODER = re.compile(r"(.*\.)?(image_encoder\.trunk|vision_encoder\.backbone)\.")
VIDEO_PARTS = (
    *("memory_attention.", "memory_encoder.", "mask_downsample.", "obj_ptr_proj.", "obj_ptr_tpos_proj."),
    *("maskmem_tpos_enc", "no_mem_pos_enc", "no_obj_ptr", "no_obj_embed_spatial"),
)
_PARTS = ("image_encoder.", "vision_encoder.", "sam_", "prompt_encoder.", "mask_decoder.", "memory_", "no_")
_POINTS = "sam_prompt_encoder.point_embeddings.weight"  # one table in transformers
_DOWNSAMPLER = "memory_encoder.mask_downsampler"

_FROM_TRANSFORMERS = [
    (r"^vision_encoder\.backbone\.", "image_encoder.trunk."),
    (r"^vision_encoder\.", "image_encoder."),
    (r"patch_embed\.projection", "patch_embed.proj"),
    (r"\.o_proj\.", ".out_proj."),
    (r"\.mlp\.proj_in\.", ".mlp.layers.0."),
    (r"\.mlp\.proj_out\.", ".mlp.layers.1."),
    ("^no_memory_embedding", "no_mem_embed"),
    ("^no_memory_positional_encoding", "no_mem_pos_enc"),
    ("^no_object_pointer", "no_obj_ptr"),
    ("^occlusion_spatial_embedding_parameter", "no_obj_embed_spatial"),
    ("^memory_temporal_positional_encoding", "maskmem_tpos_enc"),
    ("^temporal_positional_encoding_projection_layer", "obj_ptr_tpos_proj"),
    ("^object_pointer_proj", "obj_ptr_proj"),
    (r"^memory_encoder\.feature_projection", "memory_encoder.pix_feat_proj"),
    (r"^memory_encoder\.projection", "memory_encoder.out_proj"),
    (r"\.memory_fuser\.", ".fuser."),
    (r"\.depthwise_conv", ".dwconv"),
    (r"\.pointwise_conv", ".pwconv"),
    (r"(fuser\.layers\.\d+)\.scale", r"\1.gamma"),
    *((f"{_DOWNSAMPLER}.layers.{i}.conv", f"{_DOWNSAMPLER}.encoder.{3 * i}") for i in range(4)),
    *((f"{_DOWNSAMPLER}.layers.{i}.layer_norm", f"{_DOWNSAMPLER}.encoder.{3 * i + 1}") for i in range(4)),
    (f"{_DOWNSAMPLER}.final_conv", f"{_DOWNSAMPLER}.encoder.12"),
    *HEAD_NAMES,
    (r"^(prompt_encoder|mask_decoder)\.", r"sam_\1."),
]
_FROM_META = [
    (r"^(image_encoder\..*\.mlp)\.layers\.0\.", r"\1.lin1."),
    (r"^(image_encoder\..*\.mlp)\.layers\.1\.", r"\1.lin2."),
    (r"(neck\.convs\.\d)\.conv\.", r"\1."),
    (r"^sam_mask_decoder\.conv_s(\d)\.", r"image_encoder.neck.skips.\1."),
]


def to_our_names(tensors: Tensors) -> Tensors:
    """The model's tensors, out of any module around it. Ours keep their names."""
    tensors = model_tensors(tensors, ENCODER, _PARTS)
    if any(name.startswith("vision_encoder.") for name in tensors):
        tensors = renamed(tensors, _FROM_TRANSFORMERS)
        for kind, row in enumerate(tensors.pop(_POINTS) if _POINTS in tensors else ()):
            add_tensor(tensors, f"sam_prompt_encoder.point_embeddings.{kind}.weight", row[None])
    return from_metas_names(tensors)


def from_metas_names(tensors: Tensors) -> Tensors:
    return renamed(tensors, _FROM_META)
