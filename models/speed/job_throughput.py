"""The throughput and memory of a batch job, compared with the encoder's own throughput.

    python -m models.speed.job_throughput --coco DIR --model vit_h --images 2000 --formats coco png

COCO's images are repeated under new names. Each job is `freesam segment` with the boxes as prompts, in its
own process and working directory, so a file given to --model needs an absolute path.

Columns:
    images/s     from the first image's result to the end of the process
    of encoder   that rate divided by the encoder's, timed alone on a tensor that is already on the device
    first, s     from the start of the process to its first result
    peak MiB     resident memory
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import freesam
from models.harness import cli, measure, routes

# A child's peak memory starts from its parent's, so a small process has to stand between.
_LAUNCHER = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(os.waitstatus_to_exitcode(status), usage.ru_maxrss)
"""


def repeat(coco: Path, count: int, folder: Path) -> None:
    document = json.loads((coco / "instances.json").read_text())
    (folder / "images").mkdir()
    by_image = {image["id"]: [] for image in document["images"]}  # type: ignore[var-annotated]
    for annotation in document["annotations"]:
        if not annotation.get("iscrowd"):
            by_image[annotation["image_id"]].append({key: annotation[key] for key in ("bbox", "category_id")})
    images, annotations = [], []  # type: ignore[var-annotated]
    for number, image in zip(range(1, count + 1), itertools.cycle(document["images"])):
        name = f"{number:07}.jpg"
        os.symlink((coco / "images" / image["file_name"]).resolve(), folder / "images" / name)
        images.append({"id": number, "file_name": name, "width": image["width"], "height": image["height"]})
        for box in by_image[image["id"]]:
            annotations.append(box | {"id": len(annotations) + 1, "image_id": number})
    boxes = {"images": images, "annotations": annotations, "categories": document["categories"]}
    (folder / "boxes.json").write_text(json.dumps(boxes))


def encoder_rate(model: str, device: torch.device, seconds: float = 3) -> float:
    sam = freesam.load(model, device=device)
    batch = routes.random_images(sam, 8 if device.type == "cuda" else 1, device)
    sam.image_encoder(batch)
    measure.synchronize(device)
    start, done = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        done += len(sam.image_encoder(batch))
    measure.synchronize(device)
    return done / (time.perf_counter() - start)


def run_job(folder: Path, options: list[str]) -> tuple[float, float, float]:
    """Seconds to the first result and from there to the end, and the peak MiB."""
    command = [sys.executable, "-m", "freesam", "segment", "images", "--prompts", "boxes.json", "-o", "out"]
    search = os.pathsep.join(map(os.path.abspath, sys.path))
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", _LAUNCHER, *command, *options],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": search},
        stdout=subprocess.PIPE,
        text=True,
    ) as job:
        assert job.stdout is not None
        last, first = job.stdout.readline(), time.perf_counter()
        for last in job.stdout:  # noqa: B007
            pass
    end, (status, peak) = time.perf_counter(), map(int, last.split())
    if status:
        sys.exit(f"the job ended with status {status}")
    shutil.rmtree(folder / "out")
    return first - start, end - first, peak / 1024


def main() -> None:
    parser = cli.parser(__doc__, "--coco", "--model", "--device")
    parser.set_defaults(model="vit_h")
    parser.add_argument("--images", type=int, nargs="+", default=[2000], metavar="N")
    parser.add_argument("--formats", nargs="+", default=["coco"], metavar="F")
    args = parser.parse_args()
    machine, own = measure.use_device(args.device), encoder_rate(args.model, args.device)
    titles = "images", "format", "images/s", "of encoder", "first, s", "peak MiB"
    cli.print_header(f"{Path(args.model).stem}, {machine}: encoder {own:.1f}/s", titles)
    for count in args.images:
        with tempfile.TemporaryDirectory() as name:
            repeat(args.coco, count, Path(name))
            for kind in args.formats:
                options = ["--model", args.model, "--device", str(args.device), "--format", kind]
                first, rest, peak = run_job(Path(name), options)
                rate = (count - 1) / rest
                cli.print_row(count, kind, f"{rate:.1f}", f"{rate / own:.0%}", f"{first:.1f}", f"{peak:.0f}")


if __name__ == "__main__":
    main()
