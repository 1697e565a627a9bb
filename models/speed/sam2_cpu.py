"""Time SAM 2's image encoder on a CPU beside Meta's code and OpenVINO, with each one's error on photographs.

    python -m models.speed.sam2_cpu --coco DIR --calibration DIR --peer-cache DIR --json results.json
    python -m models.speed.sam2_cpu --coco DIR --limit 60 --routes freesam-int8    # the error on more images

It needs Meta's `sam2` package, and for OpenVINO `pip install 'freesam[peers]'`. The route meta-bf16 is Meta's
code under autocast, and openvino is in bf16 where the CPU has it.

Columns:
    ms          milliseconds per image: the median of interleaved rounds
    speed       speedup over meta-fp32
    warm up s   the first call; for OpenVINO, its export and calibration too, even from --peer-cache
    error       |e - e32| / |e32| of the levels at 1/4, 1/8 and 1/16, where e32 is from meta-fp32: the mean
    worst       and the largest over the photographs
"""

import argparse
import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from freesam import FreesamError, read_image
from freesam.data import SAMPLE_IMAGE
from freesam.io.files import find_images
from freesam.kernels import dispatch
from freesam.loader import read_float
from freesam.models.family import family_of
from freesam.models.sam2.model import Sam2
from freesam.models.sam2.segmenter import Sam2Segmenter
from models.harness import cli, measure
from models.harness.measure import Result
from models.peers.cpu_runtimes import OpenVino, OpenVinoFp32, OpenVinoInt8, Peer
from models.peers.metas_sam2 import MetasEncoder, metas_model

CPU = torch.device("cpu")
PEERS: dict[str, type[Peer]] = {
    "openvino-fp32": OpenVinoFp32,
    "openvino": OpenVino,
    "openvino-int8": OpenVinoInt8,
}
ROUTES = ["meta-fp32", "meta-bf16", *PEERS, "freesam-int8"]
COLUMNS = "route:14 ms:7.0f speed:.2f warm_up_s:.1f error:24 worst:24"


def build(
    route: str, model: Sam2, metas: MetasEncoder, calibration: Sequence[Tensor], cache: Path | None
) -> Callable[[Tensor], Any]:
    if route in PEERS:
        return PEERS[route](metas, calibration if PEERS[route].calibrates else [], cache)
    if route == "freesam-int8":
        return family_of(model).convert(copy.deepcopy(model), precision="int8", device=CPU).image_encoder
    return torch.autocast("cpu", torch.bfloat16)(metas.forward) if route == "meta-bf16" else metas


@torch.no_grad()
def compare(
    model: Sam2,
    images: Sequence[Tensor],
    names: Sequence[str],
    rounds: int,
    calibration: Sequence[Tensor] = (),
    cache: Path | None = None,
) -> list[cli.Row]:
    """Each route's time on the first image, and its errors on all of them."""
    metas = MetasEncoder(metas_model(model))
    references = [metas(image) for image in images]
    results = [Result("sam2", 1, name) for name in ROUTES if name in names]
    errors: dict[str, cli.Row] = {}

    def start(result: Result) -> measure.Encoder:
        make = partial(build, result.route, model, metas, calibration, cache)
        encoder, first = measure.warm_up(result, make, images[0], 1)
        if isinstance(encoder, Peer):
            result.warm_up_s, result.note = (result.warm_up_s or 0) + encoder.saved_s, encoder.describe()
        if encoder is not metas:
            outputs = (encoder(image) if index else first for index, image in enumerate(images))
            pairs = zip(outputs, references, strict=True)
            table = torch.tensor([list(map(measure.relative_error, *pair)) for pair in pairs])
            errors[result.route] = {
                name: [round(x, 4) for x in levels.tolist()]
                for name, levels in (("error", table.mean(0)), ("worst", table.amax(0)))
            }
        return encoder

    measure.time_routes(results, start, images[0], rounds, "meta-fp32")
    return [vars(result) | errors.get(result.route, {}) for result in results]


def parse_arguments() -> argparse.Namespace:
    parser = cli.parser(__doc__, "--coco", "--model", "--limit", "--json", "--merge")
    parser.set_defaults(model="sam2.1_hiera_tiny", limit=4)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--calibration", type=Path, metavar="DIR", help="for openvino-int8; default: the bundled photograph"
    )
    parser.add_argument("--peer-cache", type=Path, metavar="DIR", help="caches OpenVINO's models")
    args = parser.parse_args()
    try:
        args.photographs = [read_image(file) for file in find_images([args.coco / "images"])[: args.limit]]
        args.calibration = [read_image(file) for file in find_images([args.calibration or SAMPLE_IMAGE])]
        args.weights = read_float(args.model)
    except FreesamError as error:
        parser.error(str(error))
    if not isinstance(args.weights, Sam2):
        parser.error(f"{args.model} is not a SAM 2: models.speed.encoder times SAM")
    return args


def main() -> int:
    args = parse_arguments()
    machine, prepare = measure.use_device(CPU), Sam2Segmenter(args.weights).prepare
    images, calibration = ([prepare([x]) for x in group] for group in (args.photographs, args.calibration))
    setup = {"machine": machine, "kernels": dispatch.backend(CPU).explain("linear"), "images": len(images)}
    report = cli.Report(args, COLUMNS, measure.RESULT_KEY, **setup)
    rows = compare(args.weights, images, args.routes, args.rounds, calibration, args.peer_cache)
    report.start_table(f"{args.model}, {len(images)} photographs, {machine}, {setup['kernels']}")
    for row in rows:
        report.add(row | {"model": args.model})
    print(*(f"\n- {row['route']}: {row['note']}" for row in rows if row["note"]), sep="")
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
