"""A checkpoint's tensors in, segment-anything's float Sam out."""

import torch
from segment_anything.modeling import Sam

from freesam.checkpoints.tensors import Tensors, as_fp32, require_same_shapes
from freesam.errors import FreesamError
from freesam.models.sam.architecture import build, pixel_statistics
from freesam.models.sam.layouts import to_stock_names
from freesam.models.sam.lora import merge_lora
from freesam.models.sam.relatives import refuse_relatives
from freesam.models.sam.shapes import architecture_in, fit_positions

_BLOCK_MATRICES = (".attn.qkv.weight", ".attn.proj.weight", ".mlp.lin1.weight", ".mlp.lin2.weight")


def read_sam(tensors: Tensors) -> Sam:
    """The encoder blocks' four matrices, nearly all of the file, stay memory-mapped (copy on write), so a
    conversion can stream through them. The rest is copied, and the mapping goes once they are replaced."""
    refuse_relatives(tensors)
    tensors = fit_positions(merge_lora(to_stock_names(tensors)))
    sam = build(architecture_in(tensors))
    _take_pixel_statistics(tensors, sam)
    require_same_shapes(tensors, sam.state_dict())
    tensors = as_fp32(
        tensors, lambda name: name.startswith("image_encoder.") and name.endswith(_BLOCK_MATRICES)
    )
    sam.load_state_dict(tensors, strict=True, assign=True)
    return sam


def _take_pixel_statistics(tensors: Tensors, sam: Sam) -> None:
    """Some forks save the two buffers that segment-anything leaves out. RGB ones must be SAM's."""
    channels = len(sam.pixel_mean)
    for name, usual in pixel_statistics(3).items():
        if name not in tensors:
            continue
        saved = tensors.pop(name).detach().to(torch.float32, copy=True).reshape(-1, 1, 1)
        if len(saved) == channels != 3:
            if not saved.isfinite().all():
                raise FreesamError(f"{name} holds NaN or infinity: the weights are damaged")
            setattr(sam, name, saved)
        elif saved.shape != usual.shape or not torch.allclose(saved, usual, rtol=0.005):
            raise FreesamError(f"its {name} is not SAM's, and freesam normalises pixels only as SAM does")
