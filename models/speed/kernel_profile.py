"""List the kernels that one pass of the encoder runs, slowest first.

    python -m models.speed.kernel_profile --models vit_b vit_h

On a GPU these are the kernels inside the graph's replay. On a CPU they are torch's operators.
"""

from collections import defaultdict

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from models.harness import cli, measure, routes


def kernel_times(encoder: measure.Encoder, images: Tensor, passes: int) -> dict[str, list[float]]:
    """The microseconds of every call of each kernel."""
    for _ in range(3 if images.is_cuda else 1):
        encoder(images)
    measure.synchronize(images.device)
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if images.is_cuda else [ProfilerActivity.CPU]
    with profile(activities=activities) as profiler:
        for _ in range(passes):
            encoder(images)
        measure.synchronize(images.device)
    times = defaultdict(list)
    for event in profiler.events():
        if not images.is_cuda:
            times[event.name].append(event.self_cpu_time_total)
        elif event.device_type == DeviceType.CUDA:
            times[event.name].append(event.time_range.elapsed_us())
    return times


def print_table(caption: str, times: dict[str, list[float]], images: int) -> None:
    total = sum(map(sum, times.values()))
    if not total:
        print(f"{caption}: the profiler recorded no kernels. It needs CUPTI and the permission to use it.")
        return
    cli.print_header(caption, ["calls per image", " mean us", "  min us", "  max us", "share", "kernel"])
    for name, calls in sorted(times.items(), key=lambda item: -sum(item[1])):
        spread = (f"{value:8.1f}" for value in (sum(calls) / len(calls), min(calls), max(calls)))
        cli.print_row(f"{len(calls) / images:15.4g}", *spread, f"{sum(calls) / total:5.1%}", name[:80])
    print(f"\n{total / images / 1000:.2f} ms of kernel time per image", flush=True)


@torch.no_grad()
def main() -> None:
    parser = cli.parser(__doc__, "--device")
    routes.add_weights_options(parser)
    parser.add_argument("--routes", nargs="+", choices=routes.ROUTES, default=["freesam-int8"])
    parser.add_argument("--batch", type=int, default=1)
    args = parser.parse_args()
    machine, passes = measure.use_device(args.device), 5 if args.device.type == "cuda" else 1
    for model, sam in routes.chosen_sams(args):
        images = routes.random_images(sam, args.batch, args.device)
        for route in args.routes:
            times = kernel_times(routes.build(route, sam, args.device), images, passes)
            print_table(f"{model}, {route}, batch {args.batch}, {machine}", times, passes * args.batch)


if __name__ == "__main__":
    main()
