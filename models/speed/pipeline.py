"""Time whole API calls, in freesam (int8) and in Meta's code: segment-anything in fp32 under torch's default
settings, or for SAM 2 `sam2` under bf16 autocast.

    python -m models.speed.pipeline --model vit_b --image photo.jpg --json results.json
    PYTHONPATH=OTHER_CHECKOUT:. python -P -m models.speed.pipeline    # time another version of freesam

Steps:
    automatic   automatic masks with the default arguments
    large       the same as RLE on an enlarged image; freesam only, and its first call at that size
    set_image   from an array
    predict     one point, different in every call, to NumPy masks that the caller discards
    keep        the same, but the caller keeps every result
    boxes       64 boxes to masks on the device

Columns:
    ms          wall time including a device synchronization: the median over interleaved rounds
    MiB         one library's peak GPU memory, weights included: reserved (with graph pools) / allocated
"""

import argparse
import itertools
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import segment_anything
import torch
from PIL import Image
from segment_anything.modeling import Sam

import freesam
from freesam.data import SAMPLE_IMAGE
from freesam.loader import read_float
from models.harness import cli, measure

# Calls per round on a GPU. The steps that report memory come first, before others leave caches behind.
STEPS = {"automatic": 1, "large": 1, "set_image": 8, "predict": 30, "keep": 30, "boxes": 3}
COLUMNS = "step stock_ms:.2f freesam_ms:.2f speed:.2f stock_masks freesam_masks stock_mib freesam_mib"

Call = Callable[[], Any]


class Side:
    """One library's classes with its model, and the GPU memory that they hold between calls."""

    def __init__(self, name: str, predictor: Any, generator: Any, load: Call, device: torch.device) -> None:
        self.name, self.predictor, self.generator, self.device = name, predictor, generator, device
        self.held = np.zeros(2)
        self.sam, _ = self.peak_of(load)

    def peak_of(self, call: Call) -> tuple[Any, list[int] | None]:
        """The call's result, and this side's peak MiB during it: reserved and allocated."""
        if self.device.type != "cuda":
            return call(), None
        measure.release_cache(self.device)
        others = np.array([torch.cuda.memory_reserved(), torch.cuda.memory_allocated()]) - self.held
        result = call()
        peak = np.array([torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()]) - others
        measure.release_cache(self.device)
        self.held = np.array([torch.cuda.memory_reserved(), torch.cuda.memory_allocated()]) - others
        return result, [round(float(size) / 2**20) for size in peak]


def race(calls: dict[str, Call], repeats: int, rounds: int, device: torch.device) -> cli.Row:
    """Each side's median time, over `repeats` separately timed calls per round."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _, name in measure.interleaved(list(calls), rounds):
        times[name] += [measure.time_calls(calls[name], device) for _ in range(repeats)]
    row = {f"{name}_ms": statistics.median(values) for name, values in times.items()}
    return row | {"speed": row["stock_ms"] / row["freesam_ms"]}


def automatic(sides: list[Side], image: np.ndarray, args: argparse.Namespace) -> cli.Row:
    row: cli.Row = {}

    def generate(name: str, generator: Any) -> None:
        row[f"{name}_masks"] = len(generator.generate(image))

    calls: dict[str, Call] = {}
    for side in sides:
        generator = side.generator(side.sam, args.points_per_side)
        call = calls[side.name] = partial(generate, side.name, generator)
        if args.device.type == "cuda":
            side.peak_of(call)  # compiles and captures
            row[f"{side.name}_mib"] = side.peak_of(call)[1]
        elif side.name == "freesam":
            side.predictor(side.sam).set_image(image)  # packs the weights
    if args.device.type == "cuda":
        race(calls, 1, 1, args.device)  # refills the allocator's cache
    times = race(calls, 1, args.rounds, args.device)
    return row | times


def large(side: Side, image: np.ndarray, args: argparse.Namespace) -> cli.Row:
    image = np.array(Image.fromarray(image).resize(args.large_size, Image.Resampling.BILINEAR))
    mode = "uncompressed_rle"
    generator = side.generator(side.sam, args.points_per_side, output_mode=mode)
    records: list[Any] = []
    timed = partial(measure.time_calls, lambda: records.extend(generator.generate(image)), args.device)
    ms, peak = side.peak_of(timed)
    return {"freesam_ms": ms, "freesam_masks": len(records), "freesam_mib": peak}


def prompted(step: str, side: Side, image: np.ndarray) -> Call:
    """A side's call for one of the predictor's steps, warmed up."""
    predictor = side.predictor(side.sam)
    predictor.set_image(image)
    random, extent = np.random.default_rng(0), image.shape[1::-1]
    points, labels, kept = itertools.cycle(random.random((1000, 1, 2)) * extent), np.ones(1, int), []
    corners = np.sort(random.random((64, 2, 2)) * extent, axis=1).reshape(64, 4)
    if hasattr(predictor, "predict_torch"):
        corners, decode = predictor.transform.apply_boxes(corners, image.shape[:2]), predictor.predict_torch
        boxes = torch.tensor(corners, dtype=torch.float32, device=side.device)
    else:
        boxes, decode = predictor._prep_prompts(None, None, corners, None, True)[3], predictor._predict
    call = {
        "set_image": lambda: predictor.set_image(image),
        "predict": lambda: predictor.predict(next(points), labels),
        "keep": lambda: kept.append(predictor.predict(next(points), labels)),
        "boxes": lambda: decode(None, None, boxes, multimask_output=False),
    }[step]
    for _ in range(3 if side.device.type == "cuda" else int(step != "set_image")):
        call()
    return call


def run_step(step: str, sides: list[Side], image: np.ndarray, args: argparse.Namespace) -> cli.Row:
    if step == "automatic":
        return automatic(sides, image, args)
    if step == "large":
        return large(sides[1], image, args)
    repeats = STEPS[step] if args.device.type == "cuda" else max(1, STEPS[step] // 6)
    return race({side.name: prompted(step, side, image) for side in sides}, repeats, args.rounds, args.device)


def sides_for(source: str, device: torch.device) -> list[Side]:
    model, load = read_float(source), partial(freesam.load, source, device=device)
    if isinstance(model, Sam):
        stock = segment_anything.SamPredictor, segment_anything.SamAutomaticMaskGenerator
        ours: tuple[Any, Any] = freesam.SamPredictor, freesam.SamAutomaticMaskGenerator
    else:
        from freesam.sam2.automatic_mask_generator import SAM2AutomaticMaskGenerator, SAM2ImagePredictor
        from models.peers.metas_sam2 import metas_generator, metas_model, metas_predictor

        model, stock = metas_model(model), (metas_predictor, metas_generator)
        ours = SAM2ImagePredictor, SAM2AutomaticMaskGenerator
    return [Side("stock", *stock, lambda: model.to(device), device), Side("freesam", *ours, load, device)]


def size(text: str) -> tuple[int, int]:
    width, height = map(int, text.split("x"))
    return width, height


def main() -> int:
    parser = cli.parser(__doc__, "--model", "--points-per-side", "--device", "--json", "--merge")
    parser.add_argument("--image", type=Path, default=SAMPLE_IMAGE, metavar="FILE")
    parser.add_argument("--size", type=size, default="1800x1200", metavar="WxH", help="resize the image")
    parser.add_argument("--large-size", type=size, default="8000x6000", metavar="WxH")
    parser.add_argument("--steps", nargs="+", choices=STEPS, help="default: all, but `large` only on a GPU")
    parser.add_argument("--rounds", type=int, help="default: 3 on a GPU, 1 on a CPU")
    args = parser.parse_args()
    on_gpu = args.device.type == "cuda"
    args.steps = args.steps or [step for step in STEPS if on_gpu or step != "large"]
    args.rounds = args.rounds or (3 if on_gpu else 1)
    machine, model, name = measure.use_device(args.device), Path(args.model).stem, args.image.name
    report = cli.Report(args, COLUMNS, ["step"], machine=machine, model=model, image=name, size=args.size)
    picture = Image.fromarray(freesam.read_image(args.image))
    image = np.array(picture.resize(args.size, Image.Resampling.BICUBIC))
    sides = sides_for(args.model, args.device)
    autocast = torch.autocast(args.device.type, torch.bfloat16, on_gpu and not isinstance(sides[0].sam, Sam))
    report.start_table(f"{model}, {name} at {args.size[0]} x {args.size[1]}, {machine}")
    for step in (step for step in STEPS if step in args.steps):
        row: cli.Row = {"step": step}
        with measure.recording_failure(row), autocast:
            row |= run_step(step, sides, image, args)
        report.add(row)
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
