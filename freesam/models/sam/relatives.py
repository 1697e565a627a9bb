"""Relatives of SAM that a Sam cannot hold, recognised by their tensors' names."""

import re

from freesam.checkpoints.tensors import Tensors
from freesam.errors import FreesamError

_OTHER_ENCODER = "whose image encoder is not SAM's ViT: freesam cannot load it"

# The first that fits is told: SAM 3 holds parts of SAM 2, and the light SAM-HQ has MobileSAM's encoder.
_RELATIVES = {
    r"(detector|detector_model)\.(backbone|vision_encoder)\.": f"SAM 3 checkpoint, {_OTHER_ENCODER}",
    r"image_encoder\.trunk\.|vision_encoder\.backbone\.|memory_attention\.|sam_mask_decoder\.": (
        f"SAM 2 checkpoint, {_OTHER_ENCODER}"
    ),
    r"image_encoder\.(patch_embed\.seq|layers\.\d+\.blocks)\.": (
        f"MobileSAM (TinyViT) checkpoint, {_OTHER_ENCODER}"
    ),
    r"(hf_token|hq_token)\.weight": (
        "SAM-HQ checkpoint, and a Sam has no room for its HQ decoder: "
        "build the model with segment-anything-hq and pass it to freesam.optimize"
    ),
}


def refuse_relatives(tensors: Tensors) -> None:
    for pattern, description in _RELATIVES.items():
        if any(re.search(rf"(^|\.)({pattern})", name) for name in tensors):
            raise FreesamError(f"this is a {description}")
