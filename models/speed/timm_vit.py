"""Time a timm ViT with random weights, in plain fp16 and after `freesam.optimize`.

    python -m models.speed.timm_vit --model vit_large_patch16_224 --batch 64

Every route takes the same fp16 images and gives fp16 logits (fp32 on a CPU, where the baseline is fp32 too).

Columns:
    batch ms    milliseconds per batch: the median of interleaved rounds. In --json, `ms` is per image
    speed       speedup over timm
    load s      time to convert the fp32 model
    warm up s   the first three calls: compiling and graph capture
    error       |logits - fp32 logits| / |fp32 logits|
"""

import copy
import sys
from functools import partial
from typing import Any

import timm
import torch
from torch import Tensor, nn

import freesam
from models.harness import cli, measure, routes
from models.harness.measure import Encoder, Result

ROUTES = ("timm", *(f"freesam-{precision}" for precision in routes.PRECISIONS))
DEFAULT_ROUTES = ["timm", "freesam-int8", "freesam-fp16"]
COLUMNS = "route:12 batch_ms:.2f speed:.2f load_s:.1f warm_up_s:.1f error:7.5f"


def build(route: str, stock: nn.Module, dtype: torch.dtype) -> Encoder:
    model: Any = copy.deepcopy(stock).to(dtype)
    if route != "timm":
        freesam.optimize(model, route.removeprefix("freesam-"))
        if model.freesam_report.left:
            raise RuntimeError(f"freesam.optimize {model.freesam_report}")
    return model


@torch.no_grad()
def compare(name: str, stock: nn.Module, images: Tensor, names: list[str], rounds: int) -> list[Result]:
    """Measure the named routes on one batch. A route that fails does not stop the others."""
    reference = stock(images.float())

    def start(result: Result) -> Encoder:
        model, output = measure.warm_up(result, partial(build, result.route, stock, images.dtype), images, 3)
        result.error = measure.relative_error(output, reference)
        result.ms = measure.time_per_image(model, images, 2)
        return model

    results = [Result(name, len(images), route) for route in names]
    measure.time_routes(results, start, images, rounds, "timm")
    return results


def main() -> int:
    parser = cli.parser(__doc__, "--device", "--json", "--merge")
    parser.add_argument("--model", default="vit_large_patch16_224", help="a timm model name")
    parser.add_argument("--batch", nargs="+", type=int, default=[64])
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=DEFAULT_ROUTES)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    machine = measure.use_device(args.device)
    report = cli.Report(args, COLUMNS, measure.RESULT_KEY, machine=machine, weights="random")
    torch.manual_seed(0)
    with args.device:  # initializing ViT-L's weights takes seconds on a CPU
        stock: Any = timm.create_model(args.model, pretrained=False)
    stock.to(args.device).eval()
    dtype = torch.float32 if args.device.type == "cpu" else torch.float16
    for batch in args.batch:
        images = torch.randn(batch, 3, *stock.patch_embed.img_size).to(args.device, dtype)
        results = compare(args.model, stock, images, args.routes, args.rounds)
        caption = f"{args.model}, random weights, batch {batch}, {machine}, timm {timm.__version__}"
        report.start_table(caption)
        for result in results:
            report.add(vars(result) | {"batch_ms": result.ms and result.ms * batch})
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
