"""Whether our encoder can replace segment-anything's whole. A fork may have its classes with other code."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from freesam.errors import first_line
from freesam.kernels import dispatch
from freesam.kernels.backend import REFERENCE
from freesam.models.sam.convert import convert_encoder
from freesam.torch_state import torch_defaults

_SIDE = 8  # in tokens. The original needs gigabytes for a whole image's attention.
_TOLERANCE = 5e-3  # for TF32, which cuDNN uses for the original's convolutions


def _cropped(encoder: Any) -> Any:
    """New modules in fp32, for the top left corner of an image."""
    side = min(_SIDE, encoder.pos_embed.shape[1])
    tensors = {id(parameter): parameter for parameter in encoder.parameters()}
    tensors[id(encoder.pos_embed)] = encoder.pos_embed[:, :side, :side]
    for block in encoder.blocks:
        for table in () if block.window_size else (block.attn.rel_pos_h, block.attn.rel_pos_w):
            tensors[id(table)] = table.narrow(0, len(table) // 2 - side + 1, 2 * side - 1)
    memo: dict[int, Any] = {key: nn.Parameter(tensor.float(), False) for key, tensor in tensors.items()}
    memo |= {id(hooks): {} for hooks in (encoder._forward_hooks, encoder._forward_pre_hooks)}
    small = copy.deepcopy(encoder, memo)
    small.img_size = side * encoder.patch_embed.proj.stride[0]
    return small


@torch_defaults()  # segment-anything makes its indices on the default device
def difference_from_ours(encoder: Any, images: Tensor) -> str | None:
    """How the output of an encoder with the released modules differs from ours, or None."""
    small, device = _cropped(encoder), encoder.pos_embed.device
    corner = images[:1, :, : small.img_size, : small.img_size].to(device, torch.float32)
    try:
        wanted = small(corner)
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        return f"it cannot be compared with freesam's ({first_line(error)})"
    if not isinstance(wanted, Tensor):
        return f"it returns a {type(wanted).__name__}"
    with dispatch.using(REFERENCE):  # finishes sooner than the fast kernels would compile
        got = convert_encoder(small, None, precision="fp32", device=device)(corner)
    if got.shape == wanted.shape and (got - wanted).norm() <= _TOLERANCE * wanted.norm():
        return None
    return "its output differs from a standard SAM encoder's"
