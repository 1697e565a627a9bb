"""How far SAM 2 is from Meta's code in fp32 (TF32 off): in freesam's int8, and in Meta's bf16 autocast.

    python -m models.accuracy.sam2 --coco DIR --models sam2.1_hiera_tiny sam2.1_hiera_large

Needs Meta's `sam2`.

Columns:
    fine, middle, coarse   |e - e32| / |e32| of each level of features: the mean over the images
    worst                  the largest of those errors in any image
    IoU                    the mean IoU of the mask for each object's box with the reference's
    found                  the fraction of the reference's automatic masks, on the first N images, that one
                           of this route's matches with an IoU of at least 0.9
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import freesam
from freesam.accuracy.annotations import AnnotatedImage, read_annotations
from freesam.loader import read_float
from freesam.sam2.automatic_mask_generator import SAM2AutomaticMaskGenerator
from models.accuracy.scoring import MATCH, best_matches, mask_iou, without_tf32
from models.harness import cli, measure
from models.peers.metas_sam2 import metas_generator, metas_model

LEVELS = "fine", "middle", "coarse"
COLUMNS = "model:24 route:12 fine:6.4f middle:6.4f coarse:6.4f worst:6.4f boxes iou:6.4f automatic found:5.3f"


class Route(NamedTuple):
    generator: Any  # with its predictor
    context: Callable[[], AbstractContextManager[Any]]

    def prompted(self, image: np.ndarray, boxes: np.ndarray) -> tuple[list[Tensor], Tensor]:
        """The levels of features, and each box's mask."""
        predictor = self.generator.predictor
        with self.context():
            predictor.set_image(image)
            masks = predictor.predict(box=boxes, multimask_output=False)[0]
        levels = [*predictor._features["high_res_feats"], predictor._features["image_embed"]]
        return levels, torch.from_numpy(masks > 0).view(len(boxes), *image.shape[:2])

    def automatic(self, image: np.ndarray) -> list[Any]:
        with self.context():
            return self.generator.generate(image)


def compare(
    source: str, entries: list[AnnotatedImage], automatic: int, device: torch.device
) -> list[cli.Row]:
    metas = metas_generator(metas_model(read_float(source)).to(device))
    reference = Route(metas, without_tf32)
    routes = {
        "stock-bf16": Route(metas, partial(torch.autocast, device.type, torch.bfloat16)),
        "freesam-int8": Route(SAM2AutomaticMaskGenerator(freesam.load(source, device=device)), nullcontext),
    }
    scores: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in routes}
    for index, entry in enumerate(entries):
        image = entry.read()
        exact_levels, exact_masks = reference.prompted(image, entry.boxes)
        records = reference.automatic(image) if index < automatic else []
        for name, route in routes.items():
            levels, masks = route.prompted(image, entry.boxes)
            for level, value, exact in zip(LEVELS, levels, exact_levels, strict=True):
                scores[name][level].append(measure.relative_error(value, exact))
            scores[name]["iou"] += mask_iou(masks, exact_masks)
            if records:
                ious = best_matches(records, route.automatic(image), device)[0]
                scores[name]["found"] += [iou >= MATCH for iou in ious]
    return [
        {"route": name, "boxes": len(lists["iou"]), "automatic": len(lists.get("found", ()))}
        | {"worst": max(error for level in LEVELS for error in lists[level])}
        | {key: float(np.mean(values)) for key, values in lists.items()}
        for name, lists in scores.items()
    ]


def main() -> int:
    parser = cli.parser(__doc__, "--coco", "--limit", "--device", "--json", "--merge")
    parser.add_argument("--models", nargs="+", required=True, metavar="SOURCE", help="model names or files")
    parser.add_argument("--automatic", type=int, default=10, metavar="N", help="images for automatic masks")
    args = parser.parse_args()
    machine = measure.use_device(args.device)
    entries = read_annotations(args.coco / "instances.json", args.coco / "images")[: args.limit]
    report = cli.Report(args, COLUMNS, ["model", "route"], machine=machine, images=len(entries))
    report.start_table(f"{len(entries)} images, {machine}")
    for source in args.models:
        for row in compare(source, entries, args.automatic, args.device):
            report.add({"model": Path(source).name.removesuffix(".safetensors")} | row)
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
