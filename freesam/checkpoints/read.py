"""A checkpoint in, a stock float Sam out."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from freesam.checkpoints.architecture import empty_sam, encoder_size
from freesam.checkpoints.foreign import refuse_foreign
from freesam.checkpoints.layouts import to_stock_names
from freesam.checkpoints.lora import merge_lora
from freesam.checkpoints.positions import fit_positions
from freesam.checkpoints.sources import Source, locate
from freesam.checkpoints.tensors import Tensors, read_tensors
from freesam.errors import FreesamError
from freesam.io.embeddings import is_embedding
from freesam.stock import Sam

_BLOCK_MATRICES = (".attn.qkv.weight", ".attn.proj.weight", ".mlp.lin1.weight", ".mlp.lin2.weight")


def read_sam(source: Source) -> Sam:
    """segment-anything's own fp32 model with the weights of `source`, on the CPU and in eval mode.

    The encoder blocks' four matrices, nearly all of the file, stay memory-mapped (copy on write), so a
    conversion can stream through them. The rest is copied, and the mapping goes once they are replaced.
    """
    path = locate(source)
    with _naming(path):
        tensors = fit_positions(merge_lora(_named_tensors(path)))
        sam = empty_sam(tensors)
        _drop_pixel_statistics(tensors, sam)
        _require_match(tensors, sam.state_dict())
        for name, tensor in tensors.items():
            mapped = name.startswith("image_encoder.") and name.endswith(_BLOCK_MATRICES)
            tensor = tensors[name] = tensor.detach().to(torch.float32, copy=not mapped)
            if not tensor.sum().isfinite():  # one pass, and no temporary as large as the tensor
                raise FreesamError(f"{name} holds NaN or infinity: the weights are damaged")
    sam.load_state_dict(tensors, strict=True, assign=True)
    return sam.eval()


def read_encoder_size(path: Path) -> tuple[int, int]:
    """The width and the number of blocks of a float checkpoint's encoder. Quick: only shapes are read."""
    with _naming(path):
        return encoder_size(_named_tensors(path))


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except FreesamError as error:
        raise FreesamError(f"{path}: {error}") from error


def _named_tensors(path: Path) -> Tensors:
    if is_embedding(path):
        raise FreesamError("this is an image's embedding, not a model: give it to freesam.load_embedding")
    tensors = read_tensors(path)
    refuse_foreign(tensors)
    return to_stock_names(tensors)


def _drop_pixel_statistics(tensors: Tensors, sam: Sam) -> None:
    """Some forks save the two buffers that segment-anything leaves out."""
    for name in ("pixel_mean", "pixel_std"):
        if name in tensors:
            saved, usual = tensors.pop(name).float().flatten(), sam.get_buffer(name).flatten()
            if saved.shape != usual.shape or not torch.allclose(saved, usual, rtol=0.005):
                raise FreesamError(f"its {name} is not SAM's, and freesam normalises pixels only as SAM does")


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
