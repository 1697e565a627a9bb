"""A checkpoint's tensors in, our float SAM 2 out."""

from collections.abc import Mapping
from typing import Any

import torch

from freesam.checkpoints.tensors import Tensors, as_fp32, require_same_shapes
from freesam.errors import FreesamError
from freesam.models.sam2.hiera import HieraEncoder, HieraShape
from freesam.models.sam2.layouts import to_our_names
from freesam.models.sam2.model import Sam2
from freesam.models.sam2.sizes import shape_in


def blank(shape: HieraShape, video: Mapping[str, Any], precision: str = "fp32") -> Sam2:
    """A model on the meta device. video: the shapes of the video parts' tensors."""
    with torch.device("meta"):
        model = Sam2(HieraEncoder(shape, precision))
        model.make_room_for_video(video)
    return model.eval()


def read_sam2(tensors: Tensors, stated: Mapping[str, Any]) -> Sam2:
    """The encoder blocks' matrices stay memory-mapped, as in `read_sam`."""
    tensors = to_our_names(tensors)
    if "image_encoder.trunk.pos_embed_window" not in tensors:
        raise FreesamError("this is a SAM 2 checkpoint with no Hiera encoder: freesam cannot load it")
    model = blank(shape_in(tensors, stated), {name: x.shape for name, x in tensors.items()})
    require_same_shapes(tensors, model.state_dict())
    matrices = {name for name, x in tensors.items() if name.startswith("image_encoder.") and x.ndim == 2}
    model.load_state_dict(as_fp32(tensors, matrices.__contains__), assign=True)
    return model


def untrained(shape: HieraShape) -> Sam2:
    """An fp32 model on the CPU with random weights, for `load_state_dict`."""
    model = Sam2(HieraEncoder(shape).to_empty(device="cpu"))
    for name, tensor in model.image_encoder.state_dict().items():
        tensor.normal_(float(".norm" in name and name.endswith("weight")), 0.02)
    return model.eval()
