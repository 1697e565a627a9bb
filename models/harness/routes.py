"""The models and inputs that the scripts run, and the routes: named implementations of SAM's encoder."""

import argparse
import copy
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from segment_anything import sam_model_registry
from segment_anything.modeling import Sam
from segment_anything.utils.transforms import ResizeLongestSide
from torch import Tensor

from freesam import FreesamError, read_image
from freesam.data import SAMPLE_IMAGE
from freesam.loader import read_float
from freesam.models.sam.convert import convert_sam
from models.harness.measure import Encoder
from models.peers import baselines
from models.peers.cpu_runtimes import PEERS

PRECISIONS = ("int8", "fp16", "bf16", "fp32")
BASELINES = ("stock-fp32", "stock-fp16", "transformers", "compiled")
OTHER_INT8 = {"plain-w8a8": 0.0, "llm-int8": 6.0}  # the threshold above which a channel is an outlier
CALIBRATED = "freesam-calibrated"
ROUTES = (
    *BASELINES,
    "stock-autocast",
    *OTHER_INT8,
    *PEERS,
    *(f"freesam-{precision}" for precision in PRECISIONS),
)
ARCHITECTURES = ("vit_b", "vit_l", "vit_h")


def add_weights_options(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=["vit_b"], help="random weights")
    which.add_argument("--weights", nargs="+", metavar="SOURCE", help="real weights: model names or files")


def chosen_sams(args: argparse.Namespace) -> Iterator[tuple[str, Sam]]:
    for name in args.weights or args.models:
        yield name, real_sam(name) if args.weights else random_sam(name, args.device)


def random_sam(architecture: str, device: torch.device) -> Sam:
    """A stock fp32 CPU Sam with seeded weights of a trained model's scale, drawn on `device` for speed."""
    with torch.device("meta"):
        sam = sam_model_registry[architecture]()
    generator = torch.Generator(device).manual_seed(0)
    state = {}
    for name, empty in sam.state_dict().items():
        is_gain = empty.ndim == 1 and name.endswith("weight")
        values = torch.empty(empty.shape, device=device).normal_(float(is_gain), 0.02, generator=generator)
        state[name] = values.cpu()
    sam.load_state_dict(state, assign=True)
    return sam


def real_sam(source: str) -> Sam:
    """A stock fp32 CPU Sam from anything that `freesam.load` accepts."""
    return read_float(source)


def random_images(sam: Sam, batch: int, device: torch.device) -> Tensor:
    size = sam.image_encoder.img_size
    return torch.randn(batch, 3, size, size, generator=torch.Generator().manual_seed(1)).to(device)


def encoder_input(sam: Sam, image: np.ndarray) -> Tensor:
    """A uint8 H x W x 3 image as stock gives it to the encoder: fp32 1 x 3 x S x S."""
    resized = ResizeLongestSide(sam.image_encoder.img_size).apply_image(image)
    return sam.preprocess(torch.from_numpy(resized).permute(2, 0, 1)[None].to(sam.device)).contiguous()


def build(
    route: str,
    sam: Sam,
    device: torch.device,
    calibration: Sequence[np.ndarray] = (),
    peer_cache: Path | None = None,
) -> Encoder:
    """The route's encoder on `device`, with weights of its own.

    Only CALIBRATED and openvino-int8 use the images; without any, the latter takes the bundled photograph.
    """
    if route == "stock-fp32":
        return baselines.stock(sam.image_encoder, device, torch.float32)
    if route == "stock-fp16":
        return baselines.stock(sam.image_encoder, device, torch.float16)
    if route == "stock-autocast":
        return baselines.stock_autocast(sam.image_encoder, device)
    if route == "transformers":
        dtype = torch.float32 if device.type == "cpu" else torch.float16
        return baselines.transformers_sdpa(sam.image_encoder, device, dtype)
    if route == "compiled":
        return baselines.Compiled(sam.image_encoder, device, torch.float16)
    if route in OTHER_INT8:
        return baselines.llm_int8(sam.image_encoder, device, OTHER_INT8[route])
    if route in PEERS:
        if device.type != "cpu":
            raise FreesamError(f"{route} runs only with --device cpu")
        photographs = (calibration or [read_image(SAMPLE_IMAGE)]) if PEERS[route].calibrates else []
        return PEERS[route](sam.image_encoder, [encoder_input(sam, one) for one in photographs], peer_cache)
    if route == CALIBRATED:
        return convert_sam(
            copy.deepcopy(sam), precision="int8", device=device, images=calibration
        ).image_encoder
    return convert_sam(
        copy.deepcopy(sam), precision=route.removeprefix("freesam-"), device=device
    ).image_encoder
