"""How far freesam's predictor and mask generator are from segment-anything's.

    python -m models.accuracy.pipeline --coco DIR --model vit_b --automatic 10

The reference is stock in fp32 with TF32 off; freesam runs in int8 under torch's default settings. The prompts
come from COCO's objects: the box, the point farthest inside (all three masks count), that point with two
more, and that point with stock's logits for it as a mask prompt.

Rows:
    decoder            the IoU of freesam's masks with stock's, both from stock's embedding
    decoder, defaults  the same, against stock's decoder under torch's defaults (TF32 in cuDNN)
    end to end         each side from its own embedding
    automatic          each mask's best IoU with any of the other side's, on the first N images

`mean` and `worst` are IoUs, and `matched` is the fraction of masks with an IoU of at least 0.9.
"""

import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import segment_anything
import torch
from segment_anything.modeling import Sam
from torch import Tensor

import freesam
from freesam.accuracy.annotations import AnnotatedImage, read_annotations
from models.accuracy.scoring import MATCH, best_matches, mask_iou, masks_and_points, without_tf32
from models.harness import cli, measure, routes

COLUMNS = "comparison:17 kind:15 masks mean:7.5f worst:7.5f matched:.5f"

Prompts = dict[str, np.ndarray]  # arguments of `predict`, stacked over an image's objects
Scores = dict[tuple[str, str], list[float]]


def stock_predict(predictor: Any, prompts: Prompts, multimask: bool) -> tuple[Tensor, Tensor, Tensor]:
    """What `predict` returns for each object, in one batched call because stock is slow."""
    scaled, size = dict(prompts), predictor.original_size
    if "box" in prompts:
        scaled["box"] = predictor.transform.apply_boxes(prompts["box"], size)
    if "point_coords" in prompts:
        scaled["point_coords"] = predictor.transform.apply_coords(prompts["point_coords"], size)
    tensors = {key: torch.tensor(value).float().to(predictor.device) for key, value in scaled.items()}
    arguments = map(tensors.get, ("point_coords", "point_labels", "box", "mask_input"))
    return predictor.predict_torch(*arguments, multimask_output=multimask)


def our_masks(predictor: Any, prompts: Prompts, multimask: bool) -> Tensor:
    objects = (dict(zip(prompts, values, strict=True)) for values in zip(*prompts.values(), strict=True))
    masks = (predictor.predict(**one, multimask_output=multimask)[0] for one in objects)
    return torch.cat([torch.from_numpy(mask).to(predictor.device) for mask in masks])


def prompts_of(entry: AnnotatedImage, stock: Any) -> dict[str, Prompts]:
    (masks, deepest), random = masks_and_points(entry), np.random.default_rng(0)
    point = {"point_coords": deepest[:, None], "point_labels": np.ones((len(masks), 1), int)}
    inside = np.array([random.choice(np.argwhere(mask))[::-1] for mask in masks])
    several = np.stack([deepest, inside, entry.boxes[:, :2] - 2], axis=1)  # the last is outside the box
    _, scores, logits = stock_predict(stock, point, True)
    best = logits[torch.arange(len(logits), device=logits.device), scores.argmax(1), None]
    return {
        "box": {"box": entry.boxes},
        "point": point,
        "points": {"point_coords": several, "point_labels": np.tile([1, 1, 0], (len(masks), 1))},
        "mask": point | {"mask_input": best.cpu().numpy()},
    }


def compare_prompts(stock_sam: Sam, sam: Sam, entries: list[AnnotatedImage]) -> Scores:
    stock = segment_anything.SamPredictor(stock_sam)
    given, own = freesam.SamPredictor(sam), freesam.SamPredictor(sam)
    scores: Scores = defaultdict(list)
    for entry in entries:
        image = entry.read()
        with without_tf32():
            stock.set_image(image)
            kinds = prompts_of(entry, stock)
        own.set_image(image)
        for name in ("features", "original_size", "input_size", "is_image_set"):
            setattr(given, name, getattr(stock, name))
        for kind, prompts in kinds.items():
            arguments = prompts, kind == "point"
            with without_tf32():
                exact = stock_predict(stock, *arguments)[0].flatten(0, 1)
            usual = stock_predict(stock, *arguments)[0].flatten(0, 1)
            decoded = our_masks(given, *arguments)
            scores["decoder", kind] += mask_iou(decoded, exact)
            scores["decoder, defaults", kind] += mask_iou(decoded, usual)
            if kind in ("box", "point"):
                scores["end to end", kind] += mask_iou(our_masks(own, *arguments), exact)
    return dict(sorted(scores.items()))


def compare_automatic(
    stock_sam: Sam, sam: Sam, entries: list[AnnotatedImage], points_per_side: int
) -> Scores:
    stock = segment_anything.SamAutomaticMaskGenerator(stock_sam, points_per_side)
    ours = freesam.SamAutomaticMaskGenerator(sam, points_per_side)
    scores: Scores = defaultdict(list)
    for entry in entries:
        image = entry.read()
        with without_tf32():
            reference = stock.generate(image)
        found, confirmed = best_matches(reference, ours.generate(image), sam.device)
        scores["automatic", "stock's masks"] += found
        scores["automatic", "freesam's masks"] += confirmed
    return scores


def summary(comparison: str, kind: str, ious: list[float]) -> cli.Row:
    row = {"comparison": comparison, "kind": kind, "masks": len(ious)}
    if not ious:
        return row
    return row | {"mean": np.mean(ious), "worst": min(ious), "matched": np.mean(np.array(ious) >= MATCH)}


def main() -> int:
    parser = cli.parser(__doc__, "--coco", "--model", "--limit", "--points-per-side", "--device", "--json")
    parser.add_argument("--automatic", type=int, default=10, metavar="N", help="images for automatic masks")
    args = parser.parse_args()
    machine, model = measure.use_device(args.device), Path(args.model).stem
    entries = read_annotations(args.coco / "instances.json", args.coco / "images")
    sams = routes.real_sam(args.model).to(args.device), freesam.load(args.model, device=args.device)
    report = cli.Report(args, COLUMNS, machine=machine, model=model)
    report.start_table(f"{model}, {machine}")
    steps = {
        "prompts": lambda: compare_prompts(*sams, entries[: args.limit]),
        "automatic": lambda: compare_automatic(*sams, entries[: args.automatic], args.points_per_side),
    }
    for name, step in steps.items():
        rows: list[cli.Row] = [{"comparison": name}]  # replaced, unless the step fails
        with measure.recording_failure(rows[0]):
            rows = [summary(*key, ious) for key, ious in step().items()]
        for row in rows:
            report.add(row)
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
