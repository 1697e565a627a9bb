"""Time each implementation (route) of SAM's image encoder, from the same fp32 images to fp32 embeddings.

    python -m models.speed.encoder --models vit_b vit_h --batch 1 8 --json results.json
    python -m models.speed.encoder --device cpu --weights vit_b --image photo.jpg --peer-cache DIR
    PYTHONPATH=OTHER_CHECKOUT:. python -P -m models.speed.encoder    # time another version of freesam

The routes openvino, openvino-int8 and onnxruntime-int8 need a CPU and `pip install 'freesam[peers]'`.

Columns:
    ms          milliseconds per image: the median of interleaved rounds
    speed       speedup over the compiled baseline, or over stock-fp32 if that did not run
    peak MiB    GPU memory reserved by this route alone during a call, weights and graph pool included
    start MiB   the same, at its highest during loading and warm-up
    load s      time to convert the stock fp32 model and move it to the device
    warm up s   the first call: compiling and graph capture, shorter once the compilers' disk caches are full;
                for a CPU runtime, its export and calibration too, even when they come from --peer-cache
    error       |e - e32| / |e32|, where e32 is stock-fp32's embedding
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from segment_anything.modeling import Sam
from torch import Tensor

from freesam import FreesamError, read_image
from freesam.data import SAMPLE_IMAGE
from freesam.io.files import find_images
from models.harness import cli, measure, routes
from models.harness.measure import Encoder, Result
from models.peers.cpu_runtimes import PEERS, Peer

GPU_ROUTES = [*routes.BASELINES, "freesam-fp16", "freesam-int8"]
CPU_ROUTES = ["stock-fp32", "transformers", "freesam-int8"]
COLUMNS = "route:16 ms:9.2f speed:.2f peak_mib:.0f start_mib:.0f load_s:.1f warm_up_s:.1f error:7.5f"

Build = Callable[[str, Sam, torch.device], Encoder]


def start_route(result: Result, sam: Sam, images: Tensor, build: Build) -> tuple[Encoder, Tensor]:
    """Build and warm up a route. Returns its encoder, and its output on the CPU."""
    encoder, output = measure.warm_up(result, partial(build, result.route, sam, images.device), images, 1)
    if isinstance(encoder, Peer):
        result.warm_up_s = (result.warm_up_s or 0) + encoder.saved_s
        result.note = encoder.describe()
    if output.dtype != torch.float32:
        raise TypeError(f"the output is {output.dtype}, not fp32")
    return encoder, output.cpu()


def start_route_on_gpu(result: Result, sam: Sam, images: Tensor, build: Build) -> tuple[Encoder, Tensor]:
    """`start_route`, with the memory that it takes and a first timing."""
    measure.release_cache(images.device)
    others = torch.cuda.memory_reserved()
    # The allocator keeps each stream's memory apart, so on a new one it starts as empty as in a new process.
    with torch.cuda.stream(torch.cuda.Stream()):
        encoder, output = start_route(result, sam, images, build)
        result.start_mib = (torch.cuda.max_memory_reserved() - others) / 2**20
        measure.release_cache(images.device)
        encoder(images)
        result.peak_mib = (torch.cuda.max_memory_reserved() - others) / 2**20
        result.ms = measure.time_per_image(encoder, images, 2)
    measure.release_cache(images.device)
    return encoder, output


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

    def start(result: Result) -> Encoder:
        nonlocal reference
        encoder, output = (start_route_on_gpu if images.is_cuda else start_route)(result, sam, images, build)
        if result.route == "stock-fp32":
            reference = output
        if reference is not None:
            result.error = measure.relative_error(output, reference)
        return encoder

    measure.time_routes(results, start, images, rounds, "compiled", "stock-fp32")
    return results


def stock_output(sam: Sam, images: Tensor) -> Tensor:
    encoder = routes.build("stock-fp32", sam, images.device)
    return torch.cat([encoder(image).cpu() for image in images.split(1)])


def parse_arguments() -> argparse.Namespace:
    parser = cli.parser(__doc__, "--device", "--json", "--merge")
    routes.add_weights_options(parser)
    parser.add_argument("--batch", nargs="+", type=int, default=[1])
    parser.add_argument("--routes", nargs="+", choices=routes.ROUTES, help="default: those that suit DEVICE")
    parser.add_argument("--rounds", type=int, help="default: 7 on a GPU, 3 on a CPU")
    parser.add_argument("--image", type=Path, metavar="FILE", help="the input; default: noise")
    parser.add_argument(
        "--calibration", type=Path, metavar="DIR", help="for openvino-int8; default: the bundled photograph"
    )
    parser.add_argument("--peer-cache", type=Path, metavar="DIR", help="caches the CPU runtimes' models")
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
    machine, weights = measure.use_device(args.device), "real" if args.weights else "random"
    build = partial(routes.build, calibration=args.calibration, peer_cache=args.peer_cache)
    source = args.image.name if args.image else "noise"
    rounds = args.rounds or (7 if args.device.type == "cuda" else 3)
    report = cli.Report(args, COLUMNS, measure.RESULT_KEY, machine=machine, weights=weights, input=source)
    for model, sam in routes.chosen_sams(args):
        for batch in args.batch:
            if args.image:
                images = routes.encoder_input(sam, args.photograph).repeat(batch, 1, 1, 1).to(args.device)
            else:
                images = routes.random_images(sam, batch, args.device)
            results = compare(model, sam, images, args.routes, rounds, build)
            report.start_table(f"{model}, {weights} weights, {source}, batch {batch}, {machine}")
            for result in results:
                report.add(vars(result))
            print(*(f"\n- {result.route}: {result.note}" for result in results if result.note), sep="")
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
