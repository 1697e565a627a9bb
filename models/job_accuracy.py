"""COCO's mask AP of `freesam segment` from true boxes, beside that of segment-anything in fp32.

    python models/job_accuracy.py --coco DIR --model vit_b

DIR holds images/ and instances.json. Each side ranks its masks by its own predicted IoU.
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
import routes
import segment_anything
import torch
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import freesam

Results = list[dict[str, Any]]


def by_freesam(args: argparse.Namespace, *options: str) -> Results:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "freesam", "segment", args.coco / "images", "-o", out, *options]
        command += ["--prompts", args.coco / "instances.json", "--format", "coco"]
        subprocess.run(
            [*command, "--model", args.model, "--device", str(args.device)],
            check=True,
            stdout=subprocess.DEVNULL,
        )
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--coco", type=Path, required=True, metavar="DIR")
    parser.add_argument("--model", default="vit_b", metavar="SOURCE")
    parser.add_argument("--device", type=torch.device, default=routes.default_device())
    args = parser.parse_args()
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools chatters
        truth = COCO(args.coco / "instances.json")
        truth.dataset.setdefault("info", {})
        sides = {
            "segment-anything": by_stock(args, truth),
            "freesam": by_freesam(args),
            "freesam --polygons": by_freesam(args, "--polygons"),
        }
        rows = [
            f"| {name} | {len(results)} | {mask_ap(truth, results):.2f} |" for name, results in sides.items()
        ]
    print(f"{Path(args.model).stem}, {routes.describe_machine(args.device)}\n")
    print("| masks by | masks | mask AP |", "|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
