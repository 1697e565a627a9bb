"""The GPU memory that the int8 encoder reserves: to load, to capture, over many calls and batch sizes.

python models/memory.py --model vit_h
"""

import argparse

import routes
import torch

MIB = 2**20


def report(stage: str) -> None:
    torch.cuda.synchronize()
    now, peak = torch.cuda.memory_reserved() / MIB, torch.cuda.max_memory_reserved() / MIB
    print(f"| {stage} | {peak:.0f} | {now:.0f} |", flush=True)
    torch.cuda.reset_peak_memory_stats()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=routes.ARCHITECTURES, default="vit_h", help="with random weights")
    model, device = parser.parse_args().model, torch.device("cuda")
    sam = routes.random_sam(model, device)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    print(f"{model}, {routes.describe_machine(device)}\n\n| stage | peak MiB | MiB after |\n|---|---|---|")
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
