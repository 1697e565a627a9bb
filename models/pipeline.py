"""Time what a user waits for, in freesam (int8) and in segment-anything (fp32, torch's default settings).

    python models/pipeline.py --model vit_b --image photo.jpg --json results.json

Steps:
    automatic   automatic masks with the default arguments
    large       the same in RLE mode on an enlargement of the image; freesam only, and its first such call
    set_image   from an array
    predict     one point, another in every call, to NumPy masks that the caller drops
    keep        the same, where the caller keeps every result
    boxes       64 boxes through predict_torch

Columns:
    ms          wall clock up to a device sync: the median over interleaved rounds
    MiB         one side's peak GPU memory, weights included: reserved (with graph pools) / allocated
"""

import argparse
import itertools
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import routes
import segment_anything
import torch
from benchmark import release_cache
from PIL import Image

import freesam
from freesam.errors import first_line

PHOTOGRAPHS = Path(freesam.__file__).parent / "data"
# Calls in a round on a GPU. The steps that report memory come first, before others leave caches behind.
STEPS = {"automatic": 1, "large": 1, "set_image": 8, "predict": 30, "keep": 30, "boxes": 3}
COLUMNS = ("stock_ms", "freesam_ms", "speed", "stock_masks", "freesam_masks", "stock_mib", "freesam_mib")

Call = Callable[[], Any]


class Side:
    """One library with its model, and the GPU memory that they hold between calls."""

    def __init__(self, name: str, library: ModuleType, load: Call, device: torch.device) -> None:
        self.name, self.library, self.device = name, library, device
        self.held = np.zeros(2)
        self.sam, _ = self.peak_of(load)

    def peak_of(self, call: Call) -> tuple[Any, list[int] | None]:
        """The call's result, and this side's peak MiB during it: reserved and allocated."""
        if self.device.type != "cuda":
            return call(), None
        release_cache(self.device)
        others = np.array([torch.cuda.memory_reserved(), torch.cuda.memory_allocated()]) - self.held
        result = call()
        peak = np.array([torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()]) - others
        release_cache(self.device)
        self.held = np.array([torch.cuda.memory_reserved(), torch.cuda.memory_allocated()]) - others
        return result, [round(float(size) / 2**20) for size in peak]


def timed(call: Call, device: torch.device) -> float:
    routes.synchronize(device)
    start = time.perf_counter()
    call()
    routes.synchronize(device)
    return (time.perf_counter() - start) * 1000


def race(calls: dict[str, Call], repeats: int, rounds: int, device: torch.device) -> dict[str, Any]:
    """Give each side a burst of calls in every round, in an order that alternates."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for index in range(rounds):
        for name in list(calls)[:: -1 if index % 2 else 1]:
            times[name] += [timed(calls[name], device) for _ in range(repeats)]
    row = {f"{name}_ms": statistics.median(values) for name, values in times.items()}
    return row | {"speed": row["stock_ms"] / row["freesam_ms"]}


def automatic(sides: list[Side], image: np.ndarray, args: argparse.Namespace) -> dict[str, Any]:
    row: dict[str, Any] = {}

    def generate(name: str, generator: Any) -> None:
        row[f"{name}_masks"] = len(generator.generate(image))

    calls: dict[str, Call] = {}
    for side in sides:
        generator = side.library.SamAutomaticMaskGenerator(side.sam, args.points_per_side)
        call = calls[side.name] = partial(generate, side.name, generator)
        if args.device.type == "cuda":
            side.peak_of(call)  # compiles and captures
            row[f"{side.name}_mib"] = side.peak_of(call)[1]
        elif side.library is freesam:
            freesam.SamPredictor(side.sam).set_image(image)  # packs the weights
    if args.device.type == "cuda":
        race(calls, 1, 1, args.device)  # refills the allocator's cache
    times = race(calls, 1, args.rounds, args.device)
    return row | times


def large(side: Side, image: np.ndarray, args: argparse.Namespace) -> dict[str, Any]:
    image = np.array(Image.fromarray(image).resize(args.large_size, Image.Resampling.BILINEAR))
    mode = "uncompressed_rle"
    generator = freesam.SamAutomaticMaskGenerator(side.sam, args.points_per_side, output_mode=mode)
    records: list[Any] = []
    ms, peak = side.peak_of(lambda: timed(lambda: records.extend(generator.generate(image)), args.device))
    return {"freesam_ms": ms, "freesam_masks": len(records), "freesam_mib": peak}


def prompted(step: str, side: Side, image: np.ndarray) -> Call:
    """A side's call for one of the predictor's steps, warmed up."""
    predictor = side.library.SamPredictor(side.sam)
    predictor.set_image(image)
    random, extent = np.random.default_rng(0), image.shape[1::-1]
    points, labels, kept = itertools.cycle(random.random((1000, 1, 2)) * extent), np.ones(1, int), []
    corners = np.sort(random.random((64, 2, 2)) * extent, axis=1).reshape(64, 4)
    corners = predictor.transform.apply_boxes(corners, image.shape[:2])
    boxes = torch.tensor(corners, dtype=torch.float32, device=side.device)
    call = {
        "set_image": lambda: predictor.set_image(image),
        "predict": lambda: predictor.predict(next(points), labels),
        "keep": lambda: kept.append(predictor.predict(next(points), labels)),
        "boxes": lambda: predictor.predict_torch(None, None, boxes, multimask_output=False),
    }[step]
    for _ in range(3 if side.device.type == "cuda" else int(step != "set_image")):
        call()
    return call


def measure(step: str, sides: list[Side], image: np.ndarray, args: argparse.Namespace) -> dict[str, Any]:
    if step == "automatic":
        return automatic(sides, image, args)
    if step == "large":
        return large(sides[1], image, args)
    repeats = STEPS[step] if args.device.type == "cuda" else max(1, STEPS[step] // 6)
    return race({side.name: prompted(step, side, image) for side in sides}, repeats, args.rounds, args.device)


def format_row(row: dict[str, Any]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, list):
            return " / ".join(map(str, value))
        return f"{value:.2f}" if isinstance(value, float) else "-" if value is None else str(value)

    if "failure" in row:
        return f"| {row['step']} | FAILED: {row['failure']}"
    return f"| {row['step']} | {' | '.join(cell(row.get(key)) for key in COLUMNS)} |"


def parse_arguments() -> argparse.Namespace:
    def size(text: str) -> tuple[int, int]:
        width, height = map(int, text.split("x"))
        return width, height

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="vit_b", metavar="SOURCE")
    parser.add_argument("--image", type=Path, metavar="FILE", help="default: one that comes with freesam")
    parser.add_argument("--size", type=size, default="1800x1200", metavar="WxH", help="to resize it to")
    parser.add_argument("--large-size", type=size, default="8000x6000", metavar="WxH")
    parser.add_argument("--points-per-side", type=int, default=32, metavar="N", help="for automatic masks")
    parser.add_argument("--device", type=torch.device, default=routes.default_device())
    parser.add_argument("--steps", nargs="+", choices=STEPS, help="default: all, but `large` only on a GPU")
    parser.add_argument("--rounds", type=int, help="default: 3 on a GPU, 1 on a CPU")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    on_gpu = args.device.type == "cuda"
    args.steps = args.steps or [step for step in STEPS if on_gpu or step != "large"]
    args.rounds = args.rounds or (3 if on_gpu else 1)
    args.image = args.image or min(PHOTOGRAPHS.rglob("*.jpg"))
    return args


def main() -> int:
    args = parse_arguments()
    if args.device.type == "cuda":
        torch.cuda.set_device(args.device.index or 0)
    picture = Image.fromarray(freesam.read_image(args.image))
    image = np.array(picture.resize(args.size, Image.Resampling.BICUBIC))
    sides = [
        Side("stock", segment_anything, lambda: routes.real_sam(args.model).to(args.device), args.device),
        Side("freesam", freesam, lambda: freesam.load(args.model, device=args.device), args.device),
    ]
    machine, model = routes.describe_machine(args.device), Path(args.model).stem
    print(f"{model}, {args.image.name} at {args.size[0]} x {args.size[1]}, {machine}\n")
    print(f"| step | {' | '.join(key.replace('_', ' ').replace('mib', 'MiB') for key in COLUMNS)} |")
    print("|---" * (1 + len(COLUMNS)) + "|", flush=True)
    rows: list[dict[str, Any]] = []
    for step in (step for step in STEPS if step in args.steps):
        try:
            rows.append({"step": step} | measure(step, sides, image, args))
        except Exception as error:
            traceback.print_exc()
            rows.append({"step": step, "failure": f"{type(error).__name__}: {first_line(error)}"})
        print(format_row(rows[-1]), flush=True)
        if args.json:
            report = {"machine": machine, "model": model, "image": args.image.name, "size": args.size}
            args.json.write_text(json.dumps(report | {"results": rows}, indent=1) + "\n")
    return int(any("failure" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
