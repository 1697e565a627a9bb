"""Time tracking on a GPU, in frames that are already decoded. Each pass encodes every frame anew.

    python -m models.speed.video clip.mp4 --boxes 143,134,294,407 309,0,517,398 --objects 1 2 --size base_plus

Needs Meta's `sam2`. The weights are random. The boxes are the objects on the first frame.

Routes:
    stock-bf16, compiled   Meta's predictor under bf16 autocast, and with `vos_optimized`. Its frames are on
                           the GPU and resized beforehand, and it fills no holes
    freesam-predictor      our SAM2VideoPredictor, from arrays on the host to logits on the GPU
    freesam-tracker        `Tracker.track`, from arrays to masks on the host, with the first frame's prompts

Columns:
    ms          per frame: the median of interleaved passes
    warm up s   building the route, and its first pass. For a cold start, see models.speed.startup
"""

import itertools
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import freesam
from freesam.models.sam2.family import Sam2Family
from freesam.models.sam2.sizes import SIZES
from freesam.sam2.sam2_video_predictor import SAM2VideoPredictor
from models.harness import cli, measure
from models.peers.metas_sam2 import untrained
from models.peers.metas_video import metas_video_predictor, state_for

ROUTES = ("freesam-tracker", "freesam-predictor", "stock-bf16", "compiled")
COLUMNS = "objects route:17 ms:7.2f speed:.2f warm_up_s:.1f"
Boxes = Sequence[Sequence[float]]


def pass_of(route: str, model: Any, frames: list[np.ndarray], boxes: Boxes) -> Callable[[], object]:
    if route == "freesam-tracker":
        prompts = {0: {name: {"box": box} for name, box in enumerate(boxes)}}
        return lambda: deque(freesam.Tracker(model).track(frames, prompts), 0)
    autocast = partial(torch.autocast, "cuda", torch.bfloat16, not route.startswith("freesam"))
    with autocast():
        state = model.init_state(frames) if route.startswith("freesam") else state_for(model, frames)
        for name, box in enumerate(boxes):
            model.add_new_points_or_box(state, 0, name, box=box)

    def propagate() -> None:
        state["cached_features"] = {}
        with autocast():
            deque(model.propagate_in_video(state), 0)

    return propagate


def builder(size: str, precision: str, device: torch.device) -> Callable[[str], Any]:
    """Gives each route's model."""
    torch.manual_seed(0)
    tensors = untrained(SIZES[size]).state_dict()
    tensors["sam_mask_decoder.pred_obj_score_head.layers.2.bias"].fill_(10)  # the objects never vanish

    @cache
    def build(route: str) -> Any:
        if route == "freesam-tracker":
            return build("freesam-predictor")
        model = Sam2Family().read_as({name: x.clone() for name, x in tensors.items()}, asdict(SIZES[size]))
        if route == "freesam-predictor":
            model = Sam2Family().convert(model, precision=precision, device=device)
            return SAM2VideoPredictor(model, fill_hole_area=8, binarize_mask_from_pts_for_mem_enc=True)
        predictor = metas_video_predictor(model, device, compiled=route == "compiled")
        predictor.fill_hole_area = 0
        return predictor

    return build


def main() -> int:
    parser = cli.parser(__doc__, "--device", "--json", "--merge", "--boxes")
    parser.add_argument("video", type=Path)
    parser.add_argument(
        "--objects", nargs="+", type=int, default=[1, 5], help="how many of the boxes to track"
    )
    parser.add_argument("--size", choices=SIZES, default="base_plus")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    parser.add_argument("--frames", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if max(args.objects) > len(args.boxes):
        parser.error(f"{max(args.objects)} objects need as many --boxes")
    machine, frames = (
        measure.use_device(args.device),
        list(itertools.islice(freesam.read_video(args.video), args.frames)),
    )
    report = cli.Report(args, COLUMNS, ["model", "objects", "route"], machine=machine, frames=len(frames))
    build, running = builder(args.size, args.precision, args.device), []
    rows = [
        {"model": args.size, "objects": n, "route": route, "rounds_ms": []}
        for n in args.objects
        for route in args.routes
    ]
    for row in rows:
        print(f"starting {row['route']} with {row['objects']}", file=sys.stderr, flush=True)
        with measure.recording_failure(row):
            start = time.perf_counter()
            one_pass = pass_of(row["route"], build(row["route"]), frames, args.boxes[: row["objects"]])
            measure.time_calls(one_pass, args.device)
            row["warm_up_s"] = time.perf_counter() - start
            measure.time_calls(one_pass, args.device, 1 + (row["route"] == "compiled"))  # which captures late
            running.append((row, one_pass))
    for _, (row, one_pass) in measure.interleaved(running, args.rounds):
        with measure.recording_failure(row):
            row["rounds_ms"].append(measure.time_calls(one_pass, args.device) / len(frames))
            row["ms"] = statistics.median(row["rounds_ms"])
    baselines = {row["objects"]: row["ms"] for row in rows if row["route"] == "compiled" and "ms" in row}
    report.start_table(f"SAM 2.1 {args.size}, {len(frames)} frames, {machine}")
    for row in rows:
        report.add(
            row
            | {
                "speed": baselines[row["objects"]] / row["ms"]
                if "ms" in row and row["objects"] in baselines
                else None
            }
        )
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
