"""Time vision transformers of timm and transformers with random weights, before and after `freesam.optimize`.

    python -m models.speed.timm_vit --model vit_large_patch16_224 --batch 64
    python -m models.speed.timm_vit --model dinov3_vit_l siglip_so400m --batch 1 32
    python -m models.speed.timm_vit --model sam3_vit sam3 --batch 1

`sam3` is a whole Sam3Model call with one phrase, and has no compiled route. Every route takes the same fp16
images and gives fp16 results (fp32 on a CPU, where the baselines are fp32 too).

Routes:
    stock       the library's own code
    compiled    compiled blocks, cuDNN's attention and constant rotary tables, in one CUDA graph
    freesam-*   `freesam.optimize` in that precision

Columns:
    batch ms    milliseconds per batch: the median of interleaved rounds. In --json, `ms` is per image
    speed       speedup over the compiled route, or without it over the stock one
    load s      time to convert the fp32 model
    warm up s   the first three calls: compiling and graph capture
    error       |result - fp32 result| / |fp32 result|
"""

import copy
import json
import sys
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import Tensor, nn

import freesam
from freesam.optimization.backbones import find_backbones
from models.harness import cli, measure, routes
from models.harness.measure import Encoder, Result
from models.peers.vit_baselines import Compiled

ROUTES = ("stock", "compiled", *(f"freesam-{precision}" for precision in routes.PRECISIONS))
DEFAULT_ROUTES = ["stock", "compiled", "freesam-int8"]
COLUMNS = "route:12 batch_ms:.2f speed:.2f load_s:.1f warm_up_s:.1f error:7.5f"

_VIT_L = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
_SO400M = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
# Each model's class, and where its config differs from the default one.
IN_TRANSFORMERS: dict[str, tuple[str, dict[str, Any]]] = {
    "sam3_vit": ("Sam3ViTModel", {}),
    "sam3": ("Sam3Model", {}),
    "dinov3_vit_l": ("DINOv3ViTModel", _VIT_L | {"num_register_tokens": 4}),
    "siglip_so400m": ("SiglipVisionModel", _SO400M | {"image_size": 384, "patch_size": 14}),
}


def random_model(name: str, changes: dict[str, Any]) -> nn.Module:
    if name not in IN_TRANSFORMERS:
        return timm.create_model(name, pretrained=False, **changes)
    kind = getattr(transformers, IN_TRANSFORMERS[name][0])
    return kind(kind.config_class(**IN_TRANSFORMERS[name][1] | changes))


def call(model: Any, images: Tensor) -> Tensor:
    """timm's logits, the tokens of a transformers model, or SAM 3's mask logits."""
    if type(model).__name__ == "Sam3Model":
        phrase = torch.arange(32, device=images.device).expand(len(images), -1)
        return model(images, input_ids=phrase, attention_mask=(phrase < 4).long()).pred_masks
    output = model(images)
    return output if isinstance(output, Tensor) else output.last_hidden_state


def build(route: str, stock: nn.Module, images: Tensor) -> Encoder:
    model: Any = copy.deepcopy(stock).to(images.dtype)
    if route == "compiled":
        return Compiled(model, call, images)
    if route != "stock":
        freesam.optimize(model, route.removeprefix("freesam-"))
        if model.freesam_report.left:
            raise RuntimeError(f"freesam.optimize {model.freesam_report}")
    return partial(call, model)


@torch.no_grad()
def compare(name: str, stock: nn.Module, images: Tensor, names: list[str], rounds: int) -> list[Result]:
    """Measure the named routes on one batch. A route that fails does not stop the others."""
    reference = call(stock, images.float())

    def start(result: Result) -> Encoder:
        model, output = measure.warm_up(result, partial(build, result.route, stock, images), images, 3)
        result.error = measure.relative_error(output, reference)
        result.ms = measure.time_per_image(model, images, 2)
        return model

    results = [Result(name, len(images), route) for route in names if (name, route) != ("sam3", "compiled")]
    measure.time_routes(results, start, images, rounds, "compiled", "stock")
    return results


def main() -> int:
    parser = cli.parser(__doc__, "--device", "--json", "--merge")
    known = f"timm model names, or {', '.join(IN_TRANSFORMERS)}"
    parser.add_argument("--model", nargs="+", default=["vit_large_patch16_224"], help=known)
    parser.add_argument("--config", type=json.loads, default={}, help="JSON: changes to each model's config")
    parser.add_argument("--batch", nargs="+", type=int, default=[64])
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=DEFAULT_ROUTES)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    machine = measure.use_device(args.device)
    libraries = f"timm {timm.__version__}, transformers {transformers.__version__}"
    setup = {"machine": machine, "libraries": libraries, "weights": "random", "config": args.config}
    report = cli.Report(args, COLUMNS, measure.RESULT_KEY, **setup)
    dtype = torch.float32 if args.device.type == "cpu" else torch.float16
    for name in args.model:
        torch.manual_seed(0)
        with args.device:  # initializing ViT-L's weights takes seconds on a CPU
            stock = random_model(name, args.config).to(args.device).eval()
        for batch in args.batch:
            images = torch.randn(batch, *next(find_backbones(stock)).image_shape()).to(args.device, dtype)
            results = compare(name, stock, images, args.routes, args.rounds)
            report.start_table(f"{name}, random weights, batch {batch}, {machine}, {libraries}")
            for result in results:
                report.add(vars(result) | {"batch_ms": result.ms and result.ms * batch})
            measure.release_cache(args.device)
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
