"""A checkpoint in, a stock float Sam out."""

import torch
from segment_anything.modeling import Sam

from freesam.checkpoints.architecture import empty_sam
from freesam.checkpoints.layouts import to_stock_names
from freesam.checkpoints.sources import Source, locate
from freesam.checkpoints.tensors import Tensors, read_tensors
from freesam.errors import FreesamError

_BLOCK_MATRICES = (".attn.qkv.weight", ".attn.proj.weight", ".mlp.lin1.weight", ".mlp.lin2.weight")


def read_sam(source: Source) -> Sam:
    """segment-anything's own fp32 model with the weights of `source`, on the CPU and in eval mode.

    The encoder blocks' four matrices, nearly all of the file, stay memory-mapped (copy on write), so a
    conversion can stream through them. The rest is copied, and the mapping goes once they are replaced.
    """
    path = locate(source)
    try:
        tensors = to_stock_names(read_tensors(path))
        sam = empty_sam(tensors)
        _require_match(tensors, sam.state_dict())
    except FreesamError as error:
        raise FreesamError(f"{path}: {error}") from error
    for name, tensor in tensors.items():
        mapped = name.startswith("image_encoder.") and name.endswith(_BLOCK_MATRICES)
        tensors[name] = tensor.detach().to(torch.float32, copy=not mapped)
    sam.load_state_dict(tensors, strict=True, assign=True)
    return sam.eval()


def _require_match(found: Tensors, wanted: Tensors) -> None:
    """What strict loading checks, said in one line."""
    problems = {
        "missing": [name for name in wanted if name not in found],
        "unexpected": [name for name in found if name not in wanted],
        "wrongly shaped": [
            name for name in wanted if found.get(name, wanted[name]).shape != wanted[name].shape
        ],
        "non-float": [name for name in found if not found[name].is_floating_point()],
    }
    for kind, names in problems.items():
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise FreesamError(f"{kind} tensor {names[0]}{more}")
