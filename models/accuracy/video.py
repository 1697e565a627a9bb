"""Track each clip's objects from their first masks, and compare with Meta's code in fp32 and with the labels.

    python -m models.accuracy.video --model sam2.1_hiera_base_plus CLIP...

Needs Meta's `sam2`. A CLIP is a folder with `frames/` or else `video.mp4`, and `masks/`: one PNG per frame,
whose values are the objects. Meta's routes fill holes, through SciPy in place of its CUDA extension.

Columns:
    IoU     with Meta's fp32 masks: the mean over the objects and all frames but the first
    J, F    DAVIS's region and boundary measures, in percent, without the first and the last frame
"""

import math
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

import freesam
from freesam.loader import read_float
from models.harness import cli, measure
from models.peers.metas_sam2 import connected_components
from models.peers.metas_video import metas_video_predictor, state_for

COLUMNS = "clip:10 route:14 iou:6.4f j:6.2f f:6.2f j_and_f:.2f"


def region_iou(a: Tensor, b: Tensor) -> Tensor:
    """Of masks [..., H, W]. Two empty masks agree."""
    union = (a | b).sum((-2, -1))
    return torch.where(union > 0, (a & b).sum((-2, -1)) / union, 1.0)


def boundary_f(masks: Tensor, labels: Tensor) -> Tensor:
    """The F-measure of the boundaries of masks [N, H, W], which match within 0.8% of the diagonal."""
    radius = math.ceil(0.008 * math.hypot(*masks.shape[1:]))
    steps = torch.arange(-radius, radius + 1, device=masks.device)
    disc = (steps[:, None] ** 2 + steps**2 <= radius**2).float()[None, None]
    edges = []
    for x in (masks, labels):  # a pixel that differs from the one to its right, below it, or between those
        padded = F.pad(x[:, None].float(), (0, 1, 0, 1), mode="replicate")
        edges.append(F.max_pool2d(padded, 2, 1) + F.max_pool2d(-padded, 2, 1) > 0)
    precision, recall = (
        (
            (own & (F.conv2d(other.float(), disc, padding=radius) > 0.5)).sum((1, 2, 3)) / own.sum((1, 2, 3))
        ).nan_to_num(1)
        for own, other in (edges, edges[::-1])
    )
    return (2 * precision * recall / (precision + recall)).nan_to_num(0)


def by_meta(predictor: Any, frames: list[np.ndarray], first: Tensor, bf16: bool) -> Tensor:
    with (
        torch.autocast(predictor.device.type, torch.bfloat16, bf16),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        mock.patch("sam2.utils.misc.get_connected_components", connected_components),
    ):
        state = state_for(predictor, frames)
        for name, mask in enumerate(first):
            predictor.add_new_mask(state, 0, name, mask)
        return torch.stack([logits[:, 0] > 0 for *_, logits in predictor.propagate_in_video(state)])


def by_freesam(model: Any, frames: list[np.ndarray], first: Tensor) -> Tensor:
    results = freesam.Tracker(model).track(frames, {0: {name: {"mask": x} for name, x in enumerate(first)}})
    return torch.from_numpy(np.array([list(masks.values()) for masks in results])).to(first.device)


def read_clip(folder: Path, device: torch.device) -> tuple[list[np.ndarray], Tensor]:
    """The frames, and the labels as bool [frames, objects, H, W]."""
    frames = list(freesam.read_video(folder / ("frames" if (folder / "frames").exists() else "video.mp4")))
    pictures = (Image.open(file) for file in sorted((folder / "masks").glob("*.png")))
    labels = torch.from_numpy(
        np.stack([np.array(x if x.mode == "P" else x.convert("L")) for x in pictures])
    ).to(device)
    return frames, labels[:, None] == labels[0].unique()[1:, None, None]


def main() -> int:
    parser = cli.parser(__doc__, "--model", "--device", "--json", "--merge")
    parser.set_defaults(model="sam2.1_hiera_base_plus")
    parser.add_argument("clips", nargs="+", type=Path, metavar="CLIP")
    parser.add_argument("--precisions", nargs="+", default=["int8"])
    args = parser.parse_args()
    machine, name = measure.use_device(args.device), Path(args.model).name.removesuffix(".safetensors")
    report = cli.Report(args, COLUMNS, ["model", "clip", "route"], machine=machine)
    metas = metas_video_predictor(read_float(args.model), args.device)
    ours = {one: freesam.load(args.model, device=args.device, precision=one) for one in args.precisions}
    report.start_table(f"{name}, {machine}")
    for clip in args.clips:
        frames, labels = read_clip(clip, args.device)
        results = {
            f"stock-{kind}": by_meta(metas, frames, labels[0], kind == "bf16") for kind in ("fp32", "bf16")
        }
        results |= {f"freesam-{one}": by_freesam(model, frames, labels[0]) for one, model in ours.items()}
        for route, masks in results.items():
            j = 100 * float(region_iou(masks, labels)[1:-1].mean())
            f = 100 * float(torch.cat(list(map(boundary_f, masks[1:-1], labels[1:-1]))).mean())
            iou = float(region_iou(masks, results["stock-fp32"])[1:].mean())
            report.add(
                {
                    "model": name,
                    "clip": clip.name,
                    "route": route,
                    "iou": iou,
                    "j": j,
                    "f": f,
                    "j_and_f": (j + f) / 2,
                }
            )
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
