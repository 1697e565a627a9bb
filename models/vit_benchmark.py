"""Time a ViT of timm, with random weights, in fp16 as timm runs it and after `freesam.optimize`.

    python models/vit_benchmark.py --model vit_large_patch16_224 --batch 64

Every route takes the same fp16 images and gives fp16 logits (fp32 on a CPU, where the baseline is fp32 too).

Columns:
    ms          milliseconds a batch: the median of interleaved rounds, so that heat slows all routes alike
    speed       against timm
    load s      from the fp32 model to the route's own
    warm-up s   the first three calls: compiling and graph capture
    error       |logits - fp32 logits| / |fp32 logits|
"""

import argparse
import copy
import json
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import benchmark
import routes
import timm
import torch
from baselines import Encoder
from benchmark import Result
from torch import Tensor, nn

import freesam

ROUTES = ("timm", *(f"freesam-{precision}" for precision in routes.PRECISIONS))


def start_route(result: Result, stock: nn.Module, images: Tensor, reference: Tensor) -> nn.Module:
    start = time.perf_counter()
    model: Any = copy.deepcopy(stock).to(images.dtype)
    if result.route != "timm":
        freesam.optimize(model, result.route.removeprefix("freesam-"))
        if model.freesam_report.left:
            raise RuntimeError(f"freesam.optimize {model.freesam_report}")
    routes.synchronize(images.device)
    loaded = time.perf_counter()
    for _ in range(3):
        output = model(images)
    routes.synchronize(images.device)
    result.load_s, result.warm_up_s = loaded - start, time.perf_counter() - loaded
    result.error = routes.relative_error(output, reference)
    result.ms = benchmark.time_calls(model, images, 2)
    return model


def format_row(result: Result) -> str:
    if result.failure or result.ms is None:
        return f"| {result.route:<12} | FAILED: {result.failure}"
    return (
        f"| {result.route:<12} | {result.ms * result.batch:8.2f} | {result.speed or float('nan'):5.2f} "
        f"| {result.load_s:6.1f} | {result.warm_up_s:9.1f} | {result.error:7.5f} |"
    )


@torch.no_grad()
def compare(name: str, stock: nn.Module, images: Tensor, names: list[str], rounds: int) -> list[Result]:
    """Measure the named routes on one batch. A route that fails does not stop the others."""
    reference = stock(images.float())
    results = [Result(name, len(images), route) for route in names]
    running: list[tuple[Result, Encoder]] = []
    for result in results:
        with benchmark.recording_failure(result):
            running.append((result, start_route(result, stock, images, reference)))
        print(f"started {format_row(result)}", file=sys.stderr, flush=True)
    benchmark.time_rounds(running, images, rounds)
    baseline = next((result.ms for result in results if result.route == "timm"), None)
    for result in results:
        result.speed = baseline / result.ms if baseline and result.ms else None
    return results


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="vit_large_patch16_224", help="a name that timm knows")
    parser.add_argument("--batch", nargs="+", type=int, default=[64])
    parser.add_argument(
        "--routes", nargs="+", choices=ROUTES, default=["timm", "freesam-int8", "freesam-fp16"]
    )
    parser.add_argument("--device", type=torch.device, default=routes.default_device())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, metavar="FILE", help="its times are for one image")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    if args.device.type == "cuda":
        torch.cuda.set_device(args.device.index or 0)
    torch.manual_seed(0)
    with args.device:  # drawing ViT-L's weights takes seconds on a CPU
        stock: Any = timm.create_model(args.model, pretrained=False)
    stock.to(args.device).eval()
    dtype = torch.float32 if args.device.type == "cpu" else torch.float16
    machine, results = routes.describe_machine(args.device), []
    for batch in args.batch:
        images = torch.randn(batch, 3, *stock.patch_embed.img_size).to(args.device, dtype)
        table = compare(args.model, stock, images, args.routes, args.rounds)
        print(f"\n{args.model}, random weights, batch {batch}, {machine}, timm {timm.__version__}\n")
        print("| route        |       ms | speed | load s | warm-up s |   error |\n|---|---|---|---|---|---|")
        print("\n".join(map(format_row, table)), flush=True)
        results += table
        if args.json:
            report = {"machine": machine, "weights": "random", "results": [asdict(r) for r in results]}
            args.json.write_text(json.dumps(report, indent=1) + "\n")
    return int(any(result.failure for result in results))


if __name__ == "__main__":
    sys.exit(main())
