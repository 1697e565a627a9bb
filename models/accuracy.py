"""How far each route moves SAM's embeddings and masks from stock fp32's, on COCO's boxes.

    python models/accuracy.py --coco DIR --models vit_b vit_h --routes freesam-int8 compiled

DIR holds images/ and instances.json. Every box that is not a crowd is a prompt for one mask. Only the encoder
differs between the two sides: both use the stock fp32 decoder, and TF32 is off.
"""

import argparse
import json
import statistics
import sys
import traceback
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import routes
import torch
from baselines import Encoder
from PIL import Image
from segment_anything.modeling import Sam
from segment_anything.utils.transforms import ResizeLongestSide
from torch import Tensor

from freesam.errors import first_line

BOXES_AT_ONCE = 32


class Sample(NamedTuple):
    pixels: Tensor  # uint8 [3, h, w], resized for the encoder
    size: tuple[int, int]  # the original's height and width
    boxes: Tensor  # [N, 4] as x0, y0, x1, y1 in the resized frame


def read_coco(folder: Path, side: int, limit: int | None) -> list[Sample]:
    """The first `limit` images that have a box."""
    coco = json.loads((folder / "instances.json").read_text())
    boxes = defaultdict(list)
    for annotation in coco["annotations"]:
        if not annotation.get("iscrowd"):
            x, y, width, height = annotation["bbox"]
            boxes[annotation["image_id"]].append([x, y, x + width, y + height])
    resize, samples = ResizeLongestSide(side), []
    for entry in [entry for entry in coco["images"] if entry["id"] in boxes][:limit]:
        with Image.open(folder / "images" / entry["file_name"]) as file:
            image = np.array(file.convert("RGB"))
        size = image.shape[0], image.shape[1]
        pixels = torch.from_numpy(resize.apply_image(image)).permute(2, 0, 1).contiguous()
        corners = resize.apply_boxes(np.array(boxes[entry["id"]]), size)
        samples.append(Sample(pixels, size, torch.from_numpy(corners).float()))
    return samples


def segment(sam: Sam, encoder: Encoder, sample: Sample) -> tuple[Tensor, Tensor]:
    """The embedding, and a boolean mask [N, height, width] for each box."""
    embedding = encoder(sam.preprocess(sample.pixels.to(sam.device))[None])
    masks = []
    for boxes in sample.boxes.to(sam.device).split(BOXES_AT_ONCE):
        sparse, dense = sam.prompt_encoder(points=None, boxes=boxes, masks=None)
        positions = sam.prompt_encoder.get_dense_pe()
        logits, _ = sam.mask_decoder(embedding, positions, sparse, dense, multimask_output=False)
        masks.append(sam.postprocess_masks(logits, sample.pixels.shape[1:], sample.size) > sam.mask_threshold)
    return embedding, torch.cat(masks)[:, 0]


def mask_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU of each pair of masks. Two empty masks agree."""
    union = (a | b).sum((1, 2))
    return torch.where(union > 0, (a & b).sum((1, 2)) / union, 1.0)


def score(
    sam: Sam, encoder: Encoder, samples: list[Sample], references: list[tuple[Tensor, Tensor]]
) -> dict[str, float]:
    errors, ious = [], []
    for sample, (true_embedding, true_masks) in zip(samples, references, strict=True):
        embedding, masks = segment(sam, encoder, sample)
        errors.append(routes.relative_error(embedding, true_embedding))
        ious += mask_iou(masks, true_masks).tolist()
    return {
        "images": len(errors),
        "boxes": len(ious),
        "mean_error": statistics.fmean(errors),
        "worst_error": float(np.max(errors)),  # Unlike max(), this does not hide a NaN.
        "mean_iou": statistics.fmean(ious),
        "worst_iou": min(ious),
    }


def format_row(row: dict[str, Any]) -> str:
    start = f"| {row['model']} | {row['route']} |"
    if "failure" in row:
        return f"{start} FAILED: {row['failure']}"
    figures = " | ".join(f"{row[key]:.4f}" for key in ("mean_error", "worst_error", "mean_iou", "worst_iou"))
    return f"{start} {row['images']} | {row['boxes']} | {figures} |"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--coco", type=Path, required=True, metavar="DIR")
    parser.add_argument("--models", nargs="+", default=["vit_b"], metavar="SOURCE", help="names or files")
    parser.add_argument("--routes", nargs="+", choices=routes.ROUTES, default=["freesam-int8"])
    parser.add_argument("--limit", type=int, metavar="N", help="use only the first N images")
    parser.add_argument("--device", type=torch.device, default=routes.default_device())
    parser.add_argument("--json", type=Path, metavar="FILE")
    return parser.parse_args()


@torch.no_grad()
def main() -> int:
    args = parse_arguments()
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    machine = routes.describe_machine(args.device)
    print(f"{machine}\n")
    print("| model | route | images | boxes | mean error | worst error | mean IoU | worst IoU |")
    print("|---" * 8 + "|", flush=True)
    rows = []
    for model in args.models:
        sam = routes.real_sam(model)
        samples = read_coco(args.coco, sam.image_encoder.img_size, args.limit)
        if not samples:
            sys.exit(f"no image of {args.coco} has a box")
        sam.to(args.device)
        references = [segment(sam, sam.image_encoder, sample) for sample in samples]
        for route in args.routes:
            row = {"model": model, "route": route}
            try:
                encoder = routes.build(route, sam.cpu(), args.device)
                row |= score(sam.to(args.device), encoder, samples, references)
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
