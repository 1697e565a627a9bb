"""List the kernels that one pass of the encoder runs, slowest first.

    python models/kernel_profile.py --models vit_b vit_h

On a GPU these are the kernels inside the graph's replay. On a CPU they are torch's operators.
"""

import argparse
from collections import defaultdict

import routes
import torch
from baselines import Encoder
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


def kernel_times(encoder: Encoder, images: Tensor, passes: int) -> dict[str, list[float]]:
    """The microseconds of every call of each kernel."""
    for _ in range(3 if images.is_cuda else 1):
        encoder(images)
    routes.synchronize(images.device)
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if images.is_cuda else [ProfilerActivity.CPU]
    with profile(activities=activities) as profiler:
        for _ in range(passes):
            encoder(images)
        routes.synchronize(images.device)
    times = defaultdict(list)
    for event in profiler.events():
        if not images.is_cuda:
            times[event.name].append(event.self_cpu_time_total)
        elif event.device_type == DeviceType.CUDA:
            times[event.name].append(event.time_range.elapsed_us())
    return times


def format_table(times: dict[str, list[float]], images: int) -> str:
    total = sum(map(sum, times.values()))
    if not total:
        return "The profiler recorded no kernels: it needs CUPTI and the permission to use it."
    lines = ["| calls an image |  mean us |   min us |   max us | share | kernel |", "|---" * 6 + "|"]
    for name, calls in sorted(times.items(), key=lambda item: -sum(item[1])):
        spread = " | ".join(f"{value:8.1f}" for value in (sum(calls) / len(calls), min(calls), max(calls)))
        lines.append(f"| {len(calls) / images:14.4g} | {spread} | {sum(calls) / total:5.1%} | {name[:80]} |")
    return "\n".join([*lines, f"\n{total / images / 1000:.2f} ms of kernels an image"])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--models", nargs="+", choices=routes.ARCHITECTURES, default=["vit_b"], help="with random weights"
    )
    which.add_argument("--weights", nargs="+", metavar="SOURCE", help="real weights: names or files")
    parser.add_argument("--routes", nargs="+", choices=routes.ROUTES, default=["freesam-int8"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--device", type=torch.device, default=routes.default_device())
    args = parser.parse_args()
    if args.device.type == "cuda":
        torch.cuda.set_device(args.device.index or 0)
    passes = 5 if args.device.type == "cuda" else 1
    for model in args.weights or args.models:
        sam = routes.real_sam(model) if args.weights else routes.random_sam(model, args.device)
        images = routes.random_images(sam, args.batch, args.device)
        for route in args.routes:
            times = kernel_times(routes.build(route, sam, args.device), images, passes)
            print(f"\n{model}, {route}, batch {args.batch}, {routes.describe_machine(args.device)}\n")
            print(format_table(times, passes * args.batch), flush=True)


if __name__ == "__main__":
    main()
