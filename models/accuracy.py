"""How far each route moves SAM's embeddings and masks from stock fp32's.

    python models/accuracy.py --coco DIR --models vit_b vit_h --routes freesam-int8 freesam-bf16

DIR holds images/ and instances.json. Only the encoder differs between routes: all use the stock fp32 decoder,
and TF32 is off.

Columns:
    error        |e - e32| / |e32| of the embedding: the mean and the worst over the images
    IoU          against stock fp32's mask for each box that is no crowd: the mean and the worst
    COCO mIoU    against COCO's masks, from each box and from the point deepest in each object
    other error  the mean error on the images of --others
    flat error   the worst error on a grey, a black, a white and a noise image
"""

import argparse
import json
import sys
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import routes
import torch
from baselines import Encoder
from segment_anything.modeling import Sam
from segment_anything.utils.transforms import ResizeLongestSide
from torch import Tensor

from freesam.accuracy.annotations import inner_point, read_annotations
from freesam.errors import first_line
from freesam.io.images import read_image

COLUMNS = {
    "mean_error": "error",
    "worst_error": "worst error",
    "mean_iou": "IoU",
    "worst_iou": "worst IoU",
    "box_miou": "COCO mIoU, boxes",
    "point_miou": "COCO mIoU, points",
    "other_error": "other error",
    "flat_error": "flat error",
}


class Objects(NamedTuple):
    boxes: Tensor  # [N, 4] as x0, y0, x1, y1 in the resized frame
    points: Tensor  # [N, 1, 2], likewise
    masks: Tensor  # bool [N, height, width]


class Sample(NamedTuple):
    kind: str  # coco, other or flat
    pixels: Tensor  # uint8 [3, h, w], resized for the encoder
    objects: Objects | None = None


def read_folder(folder: Path | None) -> list[np.ndarray]:
    files = sorted(folder.iterdir()) if folder else []
    return [read_image(file) for file in files if file.suffix.lower() in (".jpg", ".jpeg", ".png")]


def read_samples(sam: Sam, coco: Path, limit: int | None = None, others: Path | None = None) -> list[Sample]:
    resize = ResizeLongestSide(sam.image_encoder.img_size)

    def resized(image: np.ndarray) -> Tensor:
        return torch.from_numpy(resize.apply_image(image)).permute(2, 0, 1).contiguous().to(sam.device)

    samples = []
    for entry in read_annotations(coco / "instances.json", coco / "images")[:limit]:
        masks = np.array([entry.mask(index) for index in range(len(entry.boxes))], order="C")
        boxes = resize.apply_boxes(entry.boxes, entry.size).astype(np.float32)
        points = resize.apply_coords(
            np.array([inner_point(mask) for mask in masks], float)[:, None], entry.size
        ).astype(np.float32)
        objects = Objects(*(torch.from_numpy(array).to(sam.device) for array in (boxes, points, masks)))
        samples.append(Sample("coco", resized(read_image(entry.path)), objects))
    samples += [Sample("other", resized(image)) for image in read_folder(others)]
    shape = (resize.target_length, resize.target_length, 3)
    flat = [np.full(shape, level, np.uint8) for level in (128, 0, 255)]
    flat.append(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    return samples + [Sample("flat", resized(image)) for image in flat]


def segment(sam: Sam, encoder: Encoder, sample: Sample) -> list[Tensor]:
    """The embedding and, if there are objects, their masks from the boxes and from the points."""
    results = [encoder(sam.preprocess(sample.pixels)[None])]
    if sample.objects is None:
        return results
    boxes, points, truth = sample.objects
    for prompt in ((None, boxes), ((points, torch.ones_like(points[..., 0])), None)):
        sparse, dense = sam.prompt_encoder(*prompt, masks=None)
        positions = sam.prompt_encoder.get_dense_pe()
        logits, scores = sam.mask_decoder(results[0], positions, sparse, dense, prompt[0] is not None)
        best = logits[torch.arange(len(logits), device=logits.device), scores.argmax(1), None]
        masks = sam.postprocess_masks(best, sample.pixels.shape[1:], truth.shape[1:])
        results.append(masks[:, 0] > sam.mask_threshold)
    return results


def mask_iou(a: Tensor, b: Tensor) -> list[float]:
    """IoU of each pair of masks. Two empty masks agree."""
    union = (a | b).sum((1, 2))
    return torch.where(union > 0, (a & b).sum((1, 2)) / union, 1.0).tolist()


def score(
    samples: list[Sample], results: list[list[Tensor]], references: list[list[Tensor]]
) -> dict[str, Any]:
    errors: dict[str, list[float]] = {"coco": [], "other": [], "flat": []}
    ious, by_box, by_point = [], [], []
    for sample, result, reference in zip(samples, results, references, strict=True):
        errors[sample.kind].append(routes.relative_error(result[0], reference[0]))
        if sample.objects is not None:
            ious += mask_iou(result[1], reference[1])
            by_box += mask_iou(result[1], sample.objects.masks)
            by_point += mask_iou(result[2], sample.objects.masks)
    # Unlike max(), NumPy's does not hide a NaN.
    return {
        "images": len(errors["coco"]),
        "boxes": len(ious),
        "mean_error": np.mean(errors["coco"]),
        "worst_error": np.max(errors["coco"]),
        "mean_iou": np.mean(ious),
        "worst_iou": min(ious),
        "box_miou": np.mean(by_box),
        "point_miou": np.mean(by_point),
        "other_error": np.mean(errors["other"]) if errors["other"] else None,
        "flat_error": np.max(errors["flat"]),
    }


def format_row(row: dict[str, Any]) -> str:
    start = f"| {row['model']} | {row['route']} |"
    if "failure" in row:
        return f"{start} FAILED: {row['failure']}"
    return start + "".join(" |" if row[key] is None else f" {row[key]:.4f} |" for key in COLUMNS)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--coco", type=Path, required=True, metavar="DIR")
    parser.add_argument("--others", type=Path, metavar="DIR", help="more images, without annotations")
    parser.add_argument("--calibration", type=Path, metavar="DIR", help=f"images for {routes.CALIBRATED}")
    parser.add_argument("--models", nargs="+", default=["vit_b"], metavar="SOURCE", help="names or files")
    choices = [*routes.ROUTES, routes.CALIBRATED]
    parser.add_argument("--routes", nargs="+", choices=choices, default=["freesam-int8"])
    parser.add_argument("--limit", type=int, metavar="N", help="use only the first N images of COCO")
    parser.add_argument("--device", type=torch.device, default=routes.default_device())
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    args.calibration = read_folder(args.calibration)
    if routes.CALIBRATED in args.routes and not args.calibration:
        parser.error(f"{routes.CALIBRATED} needs a --calibration folder with images")
    return args


@torch.no_grad()
def main() -> int:
    args = parse_arguments()
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    machine = routes.describe_machine(args.device)
    print(f"{machine}\n\n| model | route | {' | '.join(COLUMNS.values())} |")
    print("|---" * (2 + len(COLUMNS)) + "|", flush=True)
    rows = []
    for model in args.models:
        sam = routes.real_sam(model).to(args.device)
        samples = read_samples(sam, args.coco, args.limit, args.others)
        references = [segment(sam, sam.image_encoder, sample) for sample in samples]
        for route in dict.fromkeys(["stock-fp32", *args.routes]):
            row = {"model": Path(model).stem, "route": route}
            try:
                results = references
                if route != "stock-fp32":
                    encoder = routes.build(route, sam, args.device, args.calibration)
                    results = [segment(sam, encoder, sample) for sample in samples]
                row |= score(samples, results, references)
            except Exception as error:
                traceback.print_exc()
                row["failure"] = f"{type(error).__name__}: {first_line(error)}"
            print(format_row(row), flush=True)
            rows.append(row)
            if args.json:
                args.json.write_text(json.dumps({"machine": machine, "results": rows}, indent=1) + "\n")
    return int(any("failure" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
