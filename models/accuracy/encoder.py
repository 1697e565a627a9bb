"""How far each implementation (route) of SAM's encoder moves the embeddings and masks from stock fp32's.

    python -m models.accuracy.encoder --coco DIR --models vit_b vit_h --routes freesam-int8 freesam-bf16

Only the encoder differs between routes: all use the stock fp32 decoder, and TF32 is off.

Columns:
    error        |e - e32| / |e32| of the embedding: the mean and the worst over the images
    IoU          with stock fp32's mask for each box, crowd annotations excluded: the mean and the worst
    mIoU         with COCO's masks, from each box and from the point farthest inside each object
    other error  the mean error on the images of --others
    flat error   the worst error on a grey, a black, a white and a noise image
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from segment_anything.modeling import Sam
from segment_anything.utils.transforms import ResizeLongestSide
from torch import Tensor

from freesam import read_image
from freesam.accuracy.annotations import read_annotations
from models.accuracy.scoring import mask_iou, masks_and_points, without_tf32
from models.harness import cli, measure, routes

COLUMNS = """model route:18 mean_error:.4f worst_error:.4f mean_iou:.4f worst_iou:.4f
    box_miou:.4f point_miou:.4f other_error:.4f flat_error:.4f"""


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
        masks, points = masks_and_points(entry)
        boxes = resize.apply_boxes(entry.boxes, entry.size).astype(np.float32)
        points = resize.apply_coords(points[:, None], entry.size).astype(np.float32)
        objects = Objects(*(torch.from_numpy(array).to(sam.device) for array in (boxes, points, masks)))
        samples.append(Sample("coco", resized(read_image(entry.path)), objects))
    samples += [Sample("other", resized(image)) for image in read_folder(others)]
    shape = (resize.target_length, resize.target_length, 3)
    flat = [np.full(shape, level, np.uint8) for level in (128, 0, 255)]
    flat.append(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    return samples + [Sample("flat", resized(image)) for image in flat]


def segment(sam: Sam, encoder: measure.Encoder, sample: Sample) -> list[Tensor]:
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


def score(samples: list[Sample], results: list[list[Tensor]], references: list[list[Tensor]]) -> cli.Row:
    errors: dict[str, list[float]] = {"coco": [], "other": [], "flat": []}
    ious, by_box, by_point = [], [], []
    for sample, result, reference in zip(samples, results, references, strict=True):
        errors[sample.kind].append(measure.relative_error(result[0], reference[0]))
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


@torch.no_grad()
@without_tf32()
def main() -> int:
    parser = cli.parser(__doc__, "--coco", "--limit", "--device", "--json", "--merge")
    parser.add_argument("--others", type=Path, metavar="DIR", help="more images, without annotations")
    parser.add_argument("--calibration", type=Path, metavar="DIR", help=f"images for {routes.CALIBRATED}")
    parser.add_argument("--models", nargs="+", default=["vit_b"], metavar="SOURCE", help="names or files")
    choices = [*routes.ROUTES, routes.CALIBRATED]
    parser.add_argument("--routes", nargs="+", choices=choices, default=["freesam-int8"])
    args = parser.parse_args()
    calibration = read_folder(args.calibration)
    if routes.CALIBRATED in args.routes and not calibration:
        parser.error(f"{routes.CALIBRATED} needs a --calibration folder with images")
    machine = measure.use_device(args.device)
    report = cli.Report(args, COLUMNS, ["model", "route"], machine=machine)
    report.start_table(machine)
    for model in args.models:
        sam = routes.real_sam(model).to(args.device)
        samples = read_samples(sam, args.coco, args.limit, args.others)
        references = [segment(sam, sam.image_encoder, sample) for sample in samples]
        for route in dict.fromkeys(["stock-fp32", *args.routes]):
            row = {"model": Path(model).stem, "route": route}
            with measure.recording_failure(row):
                results = references
                if route != "stock-fp32":
                    encoder = routes.build(route, sam, args.device, calibration)
                    results = [segment(sam, encoder, sample) for sample in samples]
                row |= score(samples, results, references)
            report.add(row)
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
