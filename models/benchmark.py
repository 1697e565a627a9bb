"""Time SAM's image encoder by every route, from the same fp32 images to the same fp32 embeddings.

    python models/benchmark.py --models vit_b vit_h --batch 1 8 --json results.json
    python models/benchmark.py --device cpu --weights vit_b --image photo.jpg --peer-cache peers

The routes openvino, openvino-int8 and onnxruntime-int8 need a CPU and `pip install 'freesam[peers]'`.

Columns:
    ms          milliseconds an image: the median of interleaved rounds, so that heat slows all routes alike
    speed       against the compiled baseline, or against stock-fp32 where that did not run
    peak MiB    GPU memory reserved by this route alone during a call, weights and graph pool included
    start MiB   the same, at its highest during loading and warm-up
    load s      from the stock fp32 model to the route's own, on the device
    warm-up s   the first call: compiling and graph capture, shorter once the compilers' disk caches are full;
                for a CPU peer, its export and calibration too, even when they come from --peer-cache
    error       |e - e32| / |e32| against stock-fp32's output
"""

import argparse
import contextlib
import gc
import json
import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import routes
import torch
from baselines import Encoder
from cpu_peers import PEERS, Peer
from segment_anything.modeling import Sam
from torch import Tensor

from freesam.data import SAMPLE_IMAGE
from freesam.errors import FreesamError, first_line
from freesam.io.files import find_images
from freesam.io.images import read_image

GPU_ROUTES = [*routes.BASELINES, "freesam-fp16", "freesam-int8"]
CPU_ROUTES = ["stock-fp32", "transformers", "freesam-int8"]
BURST_SECONDS = 0.1
SETTLE_SECONDS = 0.05  # for the last route's idle threads to stop spinning

Build = Callable[[str, Sam, torch.device], Encoder]


@dataclass
class Result:
    model: str
    batch: int
    route: str
    ms: float | None = None
    speed: float | None = None
    peak_mib: float | None = None
    start_mib: float | None = None
    load_s: float | None = None
    warm_up_s: float | None = None
    error: float | None = None
    rounds_ms: list[float] = field(default_factory=list)
    failure: str | None = None
    note: str | None = None


@contextlib.contextmanager
def recording_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        result.failure = f"{type(error).__name__}: {first_line(error)}"


def release_cache(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def time_calls(encoder: Encoder, images: Tensor, calls: int) -> float:
    """Milliseconds an image over consecutive calls."""
    routes.synchronize(images.device)
    start = time.perf_counter()
    for _ in range(calls):
        encoder(images)
    routes.synchronize(images.device)
    return (time.perf_counter() - start) * 1000 / calls / len(images)


def start_route(result: Result, sam: Sam, images: Tensor, build: Build) -> tuple[Encoder, Tensor]:
    """Build and warm up a route; gives its encoder and its output, on the CPU."""
    start = time.perf_counter()
    encoder = build(result.route, sam, images.device)
    routes.synchronize(images.device)
    loaded = time.perf_counter()
    output = encoder(images)
    routes.synchronize(images.device)
    result.load_s, result.warm_up_s = loaded - start, time.perf_counter() - loaded
    if isinstance(encoder, Peer):
        result.warm_up_s += encoder.saved_s
        result.note = encoder.describe()
    if output.dtype != torch.float32:
        raise TypeError(f"the output is {output.dtype}, not fp32")
    return encoder, output.cpu()


def start_route_on_gpu(result: Result, sam: Sam, images: Tensor, build: Build) -> tuple[Encoder, Tensor]:
    """`start_route`, with the memory that it takes and a first timing."""
    release_cache(images.device)
    others = torch.cuda.memory_reserved()
    # The allocator keeps each stream's memory apart, so on a new one it starts as empty as in a new process.
    with torch.cuda.stream(torch.cuda.Stream()):
        encoder, output = start_route(result, sam, images, build)
        result.start_mib = (torch.cuda.max_memory_reserved() - others) / 2**20
        release_cache(images.device)
        encoder(images)
        result.peak_mib = (torch.cuda.max_memory_reserved() - others) / 2**20
        result.ms = time_calls(encoder, images, 2)
    release_cache(images.device)
    return encoder, output


def time_rounds(running: list[tuple[Result, Encoder]], images: Tensor, rounds: int) -> None:
    """Give each route a burst of calls in every round, in an order that rotates."""
    for index in range(rounds):
        first = index % max(1, len(running))
        for result, encoder in running[first:] + running[:first]:
            if result.failure:
                continue
            with recording_failure(result):
                calls = math.ceil(BURST_SECONDS * 1000 / (result.ms * len(images))) if result.ms else 1
                if index == 0 and images.is_cuda:
                    encoder(images)  # Refills the allocator's cache.
                if images.is_cpu:
                    time.sleep(SETTLE_SECONDS)
                result.rounds_ms.append(time_calls(encoder, images, calls))
                result.ms = statistics.median(result.rounds_ms)


@torch.no_grad()
def compare(
    model: str, sam: Sam, images: Tensor, names: list[str], rounds: int, build: Build = routes.build
) -> list[Result]:
    """Measure the named routes on one model and one batch. A route that fails does not stop the others."""
    if images.is_cuda:
        # torch recycles streams, and a route must not inherit an earlier table's cuBLAS workspace for free.
        torch._C._cuda_clearCublasWorkspaces()
    # In ROUTES' order, stock-fp32 comes first and gives the reference.
    results = [Result(model, len(images), name) for name in routes.ROUTES if name in names]
    reference = None if "stock-fp32" in names else stock_output(sam, images)
    start = start_route_on_gpu if images.is_cuda else start_route
    running = []
    for result in results:
        with recording_failure(result):
            encoder, output = start(result, sam, images, build)
            if result.route == "stock-fp32":
                reference = output
            if reference is not None:
                result.error = routes.relative_error(output, reference)
            running.append((result, encoder))
        print(f"started {format_row(result)}", file=sys.stderr, flush=True)
    time_rounds(running, images, rounds)

    times = {result.route: result.ms for result in results}
    baseline = times.get("compiled") or times.get("stock-fp32")
    for result in results:
        result.speed = baseline / result.ms if baseline and result.ms else None
    return results


def stock_output(sam: Sam, images: Tensor) -> Tensor:
    encoder = routes.build("stock-fp32", sam, images.device)
    return torch.cat([encoder(image).cpu() for image in images.split(1)])


def format_row(result: Result) -> str:
    figures = [
        (result.ms, 9, ".2f"),
        (result.speed, 6, ".2f"),
        (result.peak_mib, 8, ".0f"),
        (result.start_mib, 9, ".0f"),
        (result.load_s, 6, ".1f"),
        (result.warm_up_s, 9, ".1f"),
        (result.error, 7, ".5f"),
    ]
    cells = [("-" if value is None else format(value, spec)).rjust(width) for value, width, spec in figures]
    row = f"| {result.route:<16} | {' | '.join(cells)} |"
    return f"{row} FAILED: {result.failure}" if result.failure else row


def format_table(results: list[Result]) -> str:
    header = "| route            |        ms |  speed | peak MiB | start MiB | load s | warm-up s |   error |"
    rule = "".join(character if character == "|" else "-" for character in header)
    notes = [f"- {result.route}: {result.note}" for result in results if result.note]
    return "\n".join([header, rule, *map(format_row, results), *(["", *notes] if notes else [])])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--models", nargs="+", choices=routes.ARCHITECTURES, default=["vit_b"], help="with random weights"
    )
    which.add_argument("--weights", nargs="+", metavar="SOURCE", help="real weights: names or files")
    parser.add_argument("--batch", nargs="+", type=int, default=[1])
    parser.add_argument("--routes", nargs="+", choices=routes.ROUTES, help="default: those that suit DEVICE")
    parser.add_argument("--device", type=torch.device, default=routes.default_device())
    parser.add_argument("--rounds", type=int, help="default: 7 on a GPU, 3 on a CPU")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--image", type=Path, metavar="FILE", help="the input; default: noise")
    parser.add_argument(
        "--calibration", type=Path, metavar="DIR", help="for openvino-int8; default: the bundled photograph"
    )
    parser.add_argument("--peer-cache", type=Path, metavar="DIR", help="keeps the converted CPU peers")
    args = parser.parse_args()
    try:
        args.photograph = read_image(args.image) if args.image else None
        args.calibration = [read_image(file) for file in find_images([args.calibration or SAMPLE_IMAGE])]
    except FreesamError as error:
        parser.error(str(error))
    args.routes = args.routes or default_routes(args.device)
    if "openvino-int8" in args.routes and any(np.array_equal(args.photograph, c) for c in args.calibration):
        parser.error(f"openvino-int8 is calibrated on {args.image}: choose another --image or --calibration")
    return args


def default_routes(device: torch.device) -> list[str]:
    if device.type == "cuda":
        return GPU_ROUTES
    if device.type != "cpu":
        return CPU_ROUTES
    absent = [name for name, peer in PEERS.items() if peer.missing()]
    if absent:
        print(f"leaving out {', '.join(absent)}: pip install 'freesam[peers]'", file=sys.stderr)
    return [*CPU_ROUTES, *(name for name in PEERS if name not in absent)]


def main() -> int:
    args = parse_arguments()
    on_gpu = args.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(args.device.index or 0)
    build = partial(routes.build, calibration=args.calibration, peer_cache=args.peer_cache)
    source = args.image.name if args.image else "noise"
    rounds = args.rounds or (7 if on_gpu else 3)
    machine, weights = routes.describe_machine(args.device), "real" if args.weights else "random"
    results: list[Result] = []
    for model in args.weights or args.models:
        sam = routes.real_sam(model) if args.weights else routes.random_sam(model, args.device)
        for batch in args.batch:
            if args.image:
                images = routes.encoder_input(sam, args.photograph).repeat(batch, 1, 1, 1).to(args.device)
            else:
                images = routes.random_images(sam, batch, args.device)
            table = compare(model, sam, images, args.routes, rounds, build)
            print(f"\n{model}, {weights} weights, {source}, batch {batch}, {machine}\n")
            print(format_table(table), flush=True)
            results += table
            if args.json:
                rows = [asdict(result) for result in results]
                report = {"machine": machine, "weights": weights, "input": source, "results": rows}
                args.json.write_text(json.dumps(report, indent=1) + "\n")
    return int(any(result.failure for result in results))


if __name__ == "__main__":
    sys.exit(main())
