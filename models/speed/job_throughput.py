"""The throughput and memory of a batch job, compared with the encoder's own throughput.

    python -m models.speed.job_throughput --coco DIR --model vit_b
    python -m models.speed.job_throughput --coco DIR --model vit_h --growth 0

COCO's images are repeated under new names. Each job is `freesam segment` with the boxes as prompts, in its
own process and working directory, so a file given to --model needs an absolute path. `png` has its overlays.
The last job repeats the first format on --growth times the images, to show whether memory grows.

Columns:
    images/s     from the first image's result to the end of the process
    of encoder   that rate divided by the encoder's, timed alone on a tensor that is already on the device
    first, s     from the start of the process to its first result
    steady/s     from the result at a fifth of the images to the last result, so without warm-up and exit
    last, s      from the last result to the end of the process: the files of the whole job, and the exit
    peak MiB     the main process's resident memory
    helpers      how many processes it started, and the sum of their peak MiB (on Linux)
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

import freesam
from models.harness import cli, measure, routes

_FORMATS = ["coco", "yolo", "yolo-dataset", "labels", "png"]
# A child's peak memory starts from its parent's, so a small process has to stand between.
_LAUNCHER = """
import os, subprocess, sys
job = subprocess.Popen(sys.argv[1:])
print(job.pid, flush=True)
_, status, usage = os.wait4(job.pid, 0)
print(os.waitstatus_to_exitcode(status), usage.ru_maxrss)
"""


class Timing(NamedTuple):
    start: float
    results: list[float]  # when each came
    end: float
    peak: float  # MiB
    helper_peaks: list[float]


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


def encoder_rate(model: str, device: torch.device, seconds: float = 2) -> float:
    sam = freesam.load(model, device=device)
    batch = routes.random_images(sam, 8 if device.type == "cuda" else 1, device)
    sam.image_encoder(batch)
    measure.synchronize(device)
    start, done = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        done += len(sam.image_encoder(batch))
    measure.synchronize(device)
    return done / (time.perf_counter() - start)


def peaks_of_children(parent: int) -> list[float]:
    peaks = []
    for file in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):  # it has ended
            numbers = dict(re.findall(r"^(PPid|VmHWM|VmRSS):\s*(\d+)", file.read_text(), re.M))
            if numbers.get("PPid") == str(parent):
                peaks.append(int(numbers.get("VmHWM") or numbers.get("VmRSS", 0)) / 1024)
    return peaks


def run_job(folder: Path, count: int, options: list[str]) -> Timing:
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
        pid, results, helpers, line = int(job.stdout.readline()), [], [], ""
        for line in job.stdout:
            if line.startswith("images"):
                results.append(time.perf_counter())
                if len(results) == count * 9 // 10:
                    helpers = peaks_of_children(pid)
    end, (status, peak) = time.perf_counter(), map(int, line.split())
    if status:
        sys.exit(f"the job ended with status {status}")
    shutil.rmtree(folder / "out")
    return Timing(start, results, end, peak / 1024, helpers)


def print_job(kind: str, timing: Timing, encoder: float) -> None:
    start, results, end, peak, helpers = timing
    warm = results[len(results) // 5 :]
    rate, steady = (len(results) - 1) / (end - results[0]), (len(warm) - 1) / (warm[-1] - warm[0] + 1e-9)
    rates = f"{rate:.1f}", f"{rate / encoder:.0%}", f"{steady:.1f}"
    times = f"{results[0] - start:.1f}", f"{end - results[-1]:.1f}"
    cli.print_row(len(results), kind, *rates, *times, f"{peak:.0f}", f"{len(helpers)}: {sum(helpers):.0f}")


def main() -> None:
    parser = cli.parser(__doc__, "--coco", "--model", "--device")
    parser.set_defaults(model="vit_h")
    parser.add_argument("--images", type=int, nargs="+", default=[3000], metavar="N")
    parser.add_argument("--formats", nargs="+", default=_FORMATS, metavar="F")
    parser.add_argument("--growth", type=float, default=10, help="0.1 is quicker; 0 leaves the last job out")
    args = parser.parse_args()
    machine, own = measure.use_device(args.device), encoder_rate(args.model, args.device)
    titles = "images", "format", "images/s", "of encoder", "steady/s", "first, s", "last, s", "peak MiB"
    cli.print_header(f"{Path(args.model).stem}, {machine}: encoder {own:.1f}/s", (*titles, "helpers"))
    sizes = [(count, args.formats) for count in args.images]
    if args.growth:
        sizes.append((round(args.growth * args.images[0]), args.formats[:1]))
    for count, formats in sizes:
        with tempfile.TemporaryDirectory() as name:
            repeat(args.coco, count, Path(name))
            for kind in formats:
                options = ["--model", args.model, "--device", str(args.device), "--format", kind]
                print_job(kind, run_job(Path(name), count, options), own)


if __name__ == "__main__":
    main()
