"""The four released encoders, and which of them a checkpoint holds."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from freesam.checkpoints.folders import USUAL_NAMES
from freesam.checkpoints.tensors import Tensors
from freesam.errors import FreesamError
from freesam.models.sam2.hiera import HieraShape

SIZES = {
    "tiny": HieraShape(1024, 96, 1, (1, 2, 7, 2), (8, 4, 14, 7), (5, 7, 9), 7),
    "small": HieraShape(1024, 96, 1, (1, 2, 11, 2), (8, 4, 14, 7), (7, 10, 13), 7),
    "base_plus": HieraShape(1024, 112, 2, (2, 3, 16, 3), (8, 4, 14, 7), (12, 16, 20), 14),
    "large": HieraShape(1024, 144, 2, (2, 6, 36, 4), (8, 4, 16, 8), (23, 33, 43), 7),
}

_NORM = re.compile(r"image_encoder\.trunk\.blocks\.\d+\.norm2\.weight")


def shape_from(fields: Mapping[str, Any]) -> HieraShape:
    """From fields as JSON or YAML gives them."""
    fields = {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
    for name, value in fields.items():
        numbers = value if name in ("stages", "windows", "global_blocks") else (value,)
        if not isinstance(numbers, tuple) or not all(type(x) is int and x >= 0 for x in numbers):
            raise FreesamError(f"SAM 2's {name} must be in whole numbers, not {value!r}")
    shape = HieraShape(**fields)
    if len(shape.stages) != 4 or len(shape.windows) != 4:
        raise FreesamError(f"SAM 2 has four stages and their windows, not {shape.stages} and {shape.windows}")
    return shape


def _named(width: int, stages: tuple[int, ...]) -> str | None:
    return next((name for name, size in SIZES.items() if (size.width, size.stages) == (width, stages)), None)


def describe(shape: HieraShape) -> str:
    name = _named(shape.width, shape.stages)
    if name and shape == replace(SIZES[name], image_size=shape.image_size):
        return f"Hiera {name} at {shape.image_size} pixels"
    return str(shape)


def shape_in(tensors: Tensors, stated: Mapping[str, Any]) -> HieraShape:
    """The weights show the widths and depths. The rest is as `stated`, or else as in the released size."""
    blocks = Counter(x.numel() for name, x in tensors.items() if _NORM.fullmatch(name))
    width, stages = min(blocks, default=0), tuple(blocks[width] for width in sorted(blocks))
    name, found = _named(width, stages), f"an encoder of width {width} and stages {stages}"
    if name is None and "stages" not in stated:
        raise FreesamError(
            f"{found} is no released SAM 2's: give its config to freesam.sam2.build_sam.build_sam2"
        )
    shape = shape_from({**(asdict(SIZES[name]) if name else {}), **stated})
    if (shape.width, shape.stages) != (width, stages):
        raise FreesamError(f"asked for as {describe(shape)}, but it has {f'Hiera {name}' if name else found}")
    return shape


def stated_beside(checkpoint: Path) -> dict[str, Any]:
    """The image size in transformers' config.json, if it is not the usual one."""
    try:
        config = json.loads((checkpoint.parent / "config.json").read_bytes())
        is_ours = checkpoint.name in USUAL_NAMES and config["model_type"] in ("sam2", "sam2_video")
        side = config["prompt_encoder_config"]["image_size"]
    except (OSError, ValueError, LookupError, TypeError):  # none, or another program's
        return {}
    return {"image_size": side} if is_ours and side != 1024 else {}
