"""COCO mask AP of `freesam segment` and of segment-anything in fp32, with ground-truth boxes as prompts.

    python -m models.accuracy.job_mask_ap --coco DIR --model vit_b

Each library ranks its masks by its own predicted IoU.
"""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import segment_anything
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import freesam
from models.harness import cli, measure, routes

Results = list[dict[str, Any]]


def by_freesam(args: argparse.Namespace, *options: str) -> Results:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "freesam", "segment", args.coco / "images", "-o", out, *options]
        command += ["--prompts", args.coco / "instances.json", "--format", "coco"]
        command += ["--model", args.model, "--device", str(args.device)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        written = COCO(Path(out, "annotations.json"))
    kept = ("image_id", "category_id", "score")
    return [
        {key: one[key] for key in kept} | {"segmentation": written.annToRLE(one)}
        for one in written.anns.values()
    ]


def by_stock(args: argparse.Namespace, truth: COCO) -> Results:
    predictor, results = segment_anything.SamPredictor(routes.real_sam(args.model).to(args.device)), []
    for image in truth.imgs.values():
        predictor.set_image(freesam.read_image(args.coco / "images" / image["file_name"]))
        for one in truth.imgToAnns[image["id"]]:
            if not one.get("iscrowd"):
                x, y, width, height = one["bbox"]
                masks, scores, _ = predictor.predict(
                    box=np.array([x, y, x + width, y + height]), multimask_output=False
                )
                rle = coco_mask.encode(np.asfortranarray(masks[0], np.uint8))
                named = {key: one[key] for key in ("image_id", "category_id")}
                results.append(named | {"score": float(scores[0]), "segmentation": rle})
    return results


def mask_ap(truth: COCO, results: Results) -> float:
    evaluation = COCOeval(truth, truth.loadRes(results), "segm")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[0]


def main() -> None:
    args = cli.parser(__doc__, "--coco", "--model", "--device").parse_args()
    machine = measure.use_device(args.device)
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        truth = COCO(args.coco / "instances.json")
        truth.dataset.setdefault("info", {})
        sides = {
            "segment-anything": by_stock(args, truth),
            "freesam": by_freesam(args),
            "freesam --polygons": by_freesam(args, "--polygons"),
        }
        rows = [(name, len(results), f"{mask_ap(truth, results):.2f}") for name, results in sides.items()]
    cli.print_header(f"{Path(args.model).stem}, {machine}", ["masks by", "masks", "mask AP"])
    for row in rows:
        cli.print_row(*row)


if __name__ == "__main__":
    main()
