"""Time SAM 2.1's image encoder on a GPU at batch 1, from an fp32 image to its three levels of features.

    python -m models.speed.sam2 --sizes tiny base_plus large --json results.json

Needs Meta's `sam2`. The weights are random. The columns are those of models.speed.encoder, and `error` is
the largest of the three levels', against Meta's code in fp32.
"""

import copy
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from freesam.models.sam2.family import Sam2Family
from freesam.models.sam2.model import Sam2
from freesam.models.sam2.sizes import SIZES
from models.harness import cli, measure
from models.peers import sam2_baselines
from models.peers.metas_sam2 import metas_model, untrained

BASELINES = {"stock-bf16": sam2_baselines.as_shipped, "compiled": sam2_baselines.Compiled}
ROUTES = (*BASELINES, "freesam-fp16", "freesam-int8")
COLUMNS = "route:16 ms:9.2f speed:.2f load_s:.1f warm_up_s:.1f error:7.5f"


def build(route: str, model: Sam2, device: torch.device) -> Any:
    if route in BASELINES:
        return BASELINES[route](metas_model(model), device)
    precision = route.removeprefix("freesam-")
    return Sam2Family().convert(copy.deepcopy(model), precision=precision, device=device).image_encoder


@torch.no_grad()
def compare(size: str, names: Sequence[str], rounds: int, device: torch.device) -> list[measure.Result]:
    torch.manual_seed(0)
    shape = SIZES[size]
    metas, side = untrained(shape), shape.image_size
    model = Sam2Family().read_as(copy.deepcopy(metas.state_dict()), asdict(shape))
    images = torch.randn(1, 3, side, side).to(device)
    exact: Sequence[Tensor] = metas.to(device).forward_image(images)["backbone_fpn"]

    def start(result: measure.Result) -> measure.Encoder:
        encoder, levels = measure.warm_up(result, partial(build, result.route, model, device), images, 2)
        result.error = max(map(measure.relative_error, levels, exact))
        result.ms = measure.time_per_image(encoder, images, 2)
        return encoder

    results = [measure.Result(size, 1, name) for name in names]
    measure.time_routes(results, start, images, rounds, "compiled")
    return results


def main() -> int:
    parser = cli.parser(__doc__, "--device", "--json", "--merge")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    machine = measure.use_device(args.device)
    report = cli.Report(args, COLUMNS, measure.RESULT_KEY, machine=machine)
    for size in args.sizes:
        results = compare(size, args.routes, args.rounds, args.device)
        report.start_table(f"SAM 2.1 {size}, {machine}")
        for result in results:
            report.add(asdict(result))
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
