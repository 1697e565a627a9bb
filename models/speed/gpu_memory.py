"""The GPU memory that the int8 encoder reserves: for loading, graph capture, many calls and batch sizes.

python -m models.speed.gpu_memory --model vit_h
"""

import torch

from models.harness import cli, measure, routes

MIB = 2**20


def report(stage: str) -> None:
    torch.cuda.synchronize()
    now, peak = torch.cuda.memory_reserved() / MIB, torch.cuda.max_memory_reserved() / MIB
    cli.print_row(stage, f"{peak:.0f}", f"{now:.0f}")
    torch.cuda.reset_peak_memory_stats()


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--model", choices=routes.ARCHITECTURES, default="vit_h", help="with random weights")
    model, device = parser.parse_args().model, torch.device("cuda")
    sam = routes.random_sam(model, device)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    cli.print_header(f"{model}, {measure.use_device(device)}", ["stage", "peak MiB", "MiB after"])
    encoder = routes.build("freesam-int8", sam, device)
    report("loading and calibration")
    image = routes.random_images(sam, 1, device)
    encoder(image)
    report("first call, with the capture")
    for calls in (10, 1000):
        for _ in range(calls):
            encoder(image)
        report(f"{calls} more calls")
    for attempt in ("once", "again"):
        for batch in (1, 2, 3, 5, 8, 4, 7, 6):
            encoder(image.expand(batch, -1, -1, -1))
        report(f"batches of 1 to 8, {attempt}")


if __name__ == "__main__":
    main()
