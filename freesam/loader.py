"""`freesam.load`: a checkpoint in, a fast Sam out."""

from pathlib import Path

import torch
from segment_anything.modeling import Sam

from freesam.checkpoints.read import read_sam
from freesam.checkpoints.sources import Source, locate
from freesam.errors import FreesamError
from freesam.models.sam import PRECISIONS
from freesam.quantize.convert import convert_sam


def load(
    source: Source = "vit_b", *, device: str | torch.device | None = None, precision: str = "int8"
) -> Sam:
    """Load a SAM whose image encoder runs on freesam's kernels.

    source: `vit_b`, `vit_l`, `vit_h`, a Hugging Face id, a folder, or a safetensors or `.pth` file.
    device: None takes CUDA, then MPS, then the CPU.
    precision: the image encoder's: `int8`, `fp16`, `bf16` or `fp32`. The rest of the model is always fp32.
    """
    require_precision(precision)
    target = pick_device(device)
    checkpoint = locate(source)
    sam = convert_sam(read_sam(checkpoint), precision=precision, device=target)
    if precision == "fp32" and target.type == "cpu":
        # Nothing has copied these out of the mapped file, which the user is free to overwrite.
        for tensor in sam.image_encoder.blocks.state_dict(keep_vars=True).values():
            tensor.data = tensor.data.clone()
    sam._freesam_checkpoint = str(checkpoint)
    return sam


def checkpoint_of(sam: Sam) -> Path | None:
    """The file that `load` read this model from, or None if it was made another way."""
    checkpoint = getattr(sam, "_freesam_checkpoint", None)
    return None if checkpoint is None else Path(checkpoint)


def require_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise FreesamError(f"unknown precision {precision!r}: use {', '.join(PRECISIONS)}")


def pick_device(device: str | torch.device | None) -> torch.device:
    """The device asked for, if this machine has it; for None, the best that it has."""
    counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if device is None:
        device = next(kind for kind, count in counts.items() if count)
    try:
        picked = torch.device(device)
        count = counts[picked.type]
    except (KeyError, RuntimeError, TypeError):
        raise FreesamError(f"unknown device {str(device)!r}: use cpu, cuda, cuda:N or mps") from None
    if (picked.index or 0) >= count:
        raise FreesamError(f"device {picked} is not available: torch finds {count} of type {picked.type}")
    return picked
