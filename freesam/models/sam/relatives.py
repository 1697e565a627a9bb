"""Recognizing, by tensor names, the SAM variants that cannot be loaded as a Sam."""

import re

from freesam.checkpoints.tensors import Tensors
from freesam.errors import FreesamError

_OTHER_ENCODER = "whose image encoder is not SAM's ViT: freesam cannot load it"

_SAM3 = r"(detector|detector_model)\.(backbone|vision_encoder)\.|detr_decoder\."

# The first match is reported: SAM 3 has parts of SAM 2, and the light SAM-HQ has MobileSAM's encoder.
_RELATIVES = {
    _SAM3: (
        "SAM 3 checkpoint, which freesam.load does not support: "
        "use freesam segment --text, or load it with transformers and pass the model to freesam.optimize"
    ),
    r"image_encoder\.trunk\.|vision_encoder\.backbone\.|memory_attention\.|sam_mask_decoder\.": (
        "SAM 2 checkpoint, which is no Sam: if it has a Hiera encoder, give it to freesam.load"
    ),
    r"image_encoder\.(patch_embed\.seq|layers\.\d+\.blocks)\.": (
        f"MobileSAM (TinyViT) checkpoint, {_OTHER_ENCODER}"
    ),
    r"(hf_token|hq_token)\.weight": (
        "SAM-HQ checkpoint, whose HQ decoder freesam.load does not support: "
        "build the model with segment-anything-hq and pass it to freesam.optimize"
    ),
}


def _has(tensors: Tensors, pattern: str) -> bool:
    return any(re.search(rf"(^|\.)({pattern})", name) for name in tensors)


def is_sam3(tensors: Tensors) -> bool:
    return _has(tensors, _SAM3)


def refuse_relatives(tensors: Tensors) -> None:
    for pattern, description in _RELATIVES.items():
        if _has(tensors, pattern):
            raise FreesamError(f"this is a {description}")
