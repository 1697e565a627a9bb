"""`freesam.optimize`: the same kernels inside a model that the user built."""

import copy
import functools
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, TypeVar

from segment_anything.modeling.common import LayerNorm2d
from torch import Tensor, nn

from freesam.errors import FreesamError
from freesam.layers.attention import FusedAttention
from freesam.layers.base import Layer
from freesam.layers.block import FusedBlock
from freesam.layers.linear import FloatLinear
from freesam.layers.mlp import FusedMlp
from freesam.loader import require_precision
from freesam.models.sam.convert import convert_encoder
from freesam.models.sam.ends import FusedNeck, FusedPatchEmbed
from freesam.models.sam.modules import FusedImageEncoder
from freesam.models.sam2.convert import convert_encoder as convert_hiera
from freesam.models.sam2.hiera import HieraEncoder, Neck, Trunk
from freesam.optimization import architectures, whole_sam
from freesam.optimization.backbones import Backbone, find_backbones
from freesam.optimization.blocks import OptimizedBlock, refuse_attentions
from freesam.optimization.calibration import calibration_batch, first_tokens
from freesam.optimization.comparison import difference_from_ours
from freesam.optimization.conversion import convert_blocks, run_stock
from freesam.optimization.known import is_customised
from freesam.optimization.patches import swap_patch_embedding
from freesam.optimization.restoring import State, require_fit, restore_blocks
from freesam.optimization.saving import guard_saving
from freesam.optimization.stack import OptimizedStack, stack_layers
from freesam.optimization.tables import keep_tables
from freesam.torch_state import plain_arithmetic

M = TypeVar("M", bound=nn.Module)

_log = logging.getLogger("freesam")

_FP32_PARTS = (
    *(FusedPatchEmbed, FusedBlock, FusedAttention, FusedMlp, FloatLinear, FusedNeck, Trunk, Neck),
    *(LayerNorm2d, nn.Conv2d, nn.LayerNorm, nn.ModuleDict, nn.ModuleList),
)


@dataclass
class OptimizeReport:
    """What `optimize` did, by the names of `model.named_modules()`."""

    precision: str
    swapped: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)  # blocks that stayed as they were, and why

    def reasons(self) -> str:
        counts = Counter(self.left.values())
        return "; ".join(f"{count} block(s), each because {reason}" for reason, count in counts.items())

    def __str__(self) -> str:
        left = f"{self.reasons()}; and " if self.left else ""
        return f"swapped {len(self.swapped)} modules for {self.precision} ones; left {left}the rest as it was"


def _join(*names: str) -> str:
    return ".".join(name for name in names if name)


def _names(backbone: Backbone) -> dict[str, str]:
    """Each block's name in the model, by its name in the stack."""
    return {name: _join(backbone.name, backbone.stack, name) for name in backbone.blocks._modules}


def _swap_blocks(backbone: Backbone, blocks: dict[str, OptimizedBlock]) -> None:
    module, stack = backbone.module, backbone.blocks
    # Nothing before or between the swapped blocks can get a gradient now, so nothing may ask for one.
    stack.requires_grad_(False)
    for _, parameter in takewhile(
        lambda named: not named[0].startswith(f"{backbone.stack}."), module.named_parameters()
    ):
        parameter.requires_grad_(False)
    for name, block in blocks.items():
        stack.register_module(name, block)
    if len(blocks) == len(stack) and not is_customised(stack):
        if type(stack) is nn.Sequential:
            module.set_submodule(backbone.stack, OptimizedStack(OrderedDict(stack._modules)).eval())
        elif type(stack) is nn.ModuleList and backbone.loops_plainly:
            stack_layers(module, backbone.stack)
    swap_patch_embedding(backbone)
    if backbone.library == "transformers":
        keep_tables(backbone)
        module.register_forward_pre_hook(refuse_attentions, with_kwargs=True)


def _is_our_fp32_encoder(module: nn.Module) -> bool:
    """Whether this is an unaltered fp32 encoder from `load` or the registry, with unrounded weights."""
    return (
        isinstance(module, FusedImageEncoder | HieraEncoder)
        and module.precision == "fp32"
        and all(
            type(part) in _FP32_PARTS and not is_customised(part)
            for child in module.children()
            for part in child.modules()
        )
    )


def _can_replace_whole(encoder: nn.Module, images: Tensor) -> bool:
    if not whole_sam.is_as_released(encoder):
        return False
    if difference := difference_from_ours(encoder, images):
        _log.warning("freesam.optimize swaps only the blocks of this image encoder, because %s", difference)
    return difference is None


def _prepare_our_hiera(encoder: HieraEncoder, images: Tensor, precision: str) -> Callable[[], None]:
    device = encoder.trunk.pos_embed.device
    fused = convert_hiera(copy.deepcopy(encoder).cpu(), images, precision=precision, device=device)

    def install() -> None:
        encoder.trunk.blocks, encoder.precision, encoder.cache = fused.trunk.blocks, precision, {}

    return install


def _require_weights(module: nn.Module) -> None:
    if any(parameter.is_meta for parameter in module.parameters()):
        raise FreesamError("the model has weights on the meta device: load them before freesam.optimize")


def _prepare(backbone: Backbone, images: Tensor | None, report: OptimizeReport) -> Callable[[], None] | None:
    """Build the backbone's new modules and add them to the report. Returns the step that installs them."""
    module, precision = backbone.module, report.precision
    names = _names(backbone)
    ours = precision != "fp32" and _is_our_fp32_encoder(module)
    if not ours and all(isinstance(block, Layer) for block in backbone.blocks):
        report.left.update(dict.fromkeys(names.values(), "it is optimized already"))
        return None
    _require_weights(module)
    if images is None:
        images = calibration_batch(backbone)
    if ours and images.shape[1:] != (shape := backbone.image_shape()):
        raise FreesamError(
            f"the encoder takes calibration images of {list(shape)}, not {list(images.shape[1:])}"
        )
    if isinstance(module, HieraEncoder):
        report.swapped += names.values()
        return _prepare_our_hiera(module, images, precision)
    # In our own encoder, the hook that takes the tokens would turn the CUDA graph off and warn of it.
    tokens, positions = (None, {}) if ours else first_tokens(backbone, images)
    if tokens is None or _can_replace_whole(module, images):
        device = module.pos_embed.device
        fused = convert_encoder(
            whole_sam.expendable(module), images.to(device), precision=precision, device=device
        )
        report.swapped += [_join(backbone.name, "patch_embed"), *names.values(), _join(backbone.name, "neck")]
        return functools.partial(whole_sam.become, module, fused.eval())
    return _step_for(
        backbone, _sorted(backbone, convert_blocks(backbone, tokens, positions, precision), report)
    )


def _sorted(
    backbone: Backbone, outcomes: Iterable[OptimizedBlock | str], report: OptimizeReport
) -> dict[str, OptimizedBlock]:
    """The new blocks by their names in the stack. Each outcome goes into the report."""
    blocks = {}
    for (name, whole), outcome in zip(_names(backbone).items(), outcomes, strict=True):
        if isinstance(outcome, str):
            report.left[whole] = outcome
        else:
            blocks[name] = outcome
            report.swapped.append(whole)
    return blocks


def _step_for(backbone: Backbone, blocks: dict[str, OptimizedBlock]) -> Callable[[], None] | None:
    return functools.partial(_swap_blocks, backbone, blocks) if blocks else None


def _prepare_saved(
    model: nn.Module, state: State, report: OptimizeReport
) -> list[Callable[[], object] | None]:
    """As `_prepare` for every backbone, and then a step that loads the weights."""
    _require_weights(model)
    steps: list[Callable[[], object] | None] = []
    every: dict[str, nn.Module] = {}
    for backbone in find_backbones(model):
        names, gives_tuple = _names(backbone), False
        positions: dict[str, Any] = {}
        if backbone.library == "transformers" or hasattr(backbone.module, "rope"):
            tokens, positions = first_tokens(backbone, calibration_batch(backbone)[:1])
            gives_tuple = run_stock(backbone.blocks[0], tokens, positions)[1]  # which depends on the version
        outcomes = restore_blocks(
            backbone, list(names.values()), state, report.precision, gives_tuple, positions
        )
        blocks = _sorted(backbone, outcomes, report)
        every |= {names[name]: block for name, block in blocks.items()}
        steps.append(_step_for(backbone, blocks))
    if every:
        require_fit(model, every, state)
    return [*steps, functools.partial(model.load_state_dict, state)]


def _why_unknown(model: nn.Module) -> str:
    reasons = (architectures.OTHERS.get(type(module).__name__) for module in model.modules())
    return next(filter(None, reasons), f"it knows {architectures.summary()}")


def _check_calibration(images: object) -> None:
    if not (isinstance(images, Tensor) and images.is_floating_point() and images.ndim == 4 and len(images)):
        raise FreesamError("calibration must be a floating-point tensor of normalised images, B x C x H x W")
    if not images.isfinite().all():
        raise FreesamError("the calibration images hold NaN or infinity")


def optimize(
    model: M, precision: str = "int8", *, calibration: Tensor | None = None, state_dict: State | None = None
) -> M:
    """Swap the blocks of each vision transformer inside `model` for freesam's, in place, and return it.

    precision: `int8`, `fp16`, `bf16` or `fp32`. The model still takes and gives the dtypes that it did.
    calibration: normalised images [B, C, H, W] for int8 to calibrate on, in place of the built-in image.
    state_dict: that of such a model after `optimize`. It is loaded, and nothing is calibrated.

    An fp32 model from `load`, the registry or `build_sam2` is converted too.
    The model comes back in eval mode, with `model.freesam_report` saying what was swapped and what was left.
    If there is nothing to swap, or anything else goes wrong, it is left as it was.
    """
    require_precision(precision)
    if not isinstance(model, nn.Module):
        raise FreesamError(f"freesam.optimize takes a torch.nn.Module, not a {type(model).__name__}")
    if calibration is not None:
        _check_calibration(calibration)
    if state_dict is not None and (calibration is not None or not isinstance(state_dict, Mapping)):
        raise FreesamError("state_dict must be an optimized model's state_dict(), without calibration images")
    report = OptimizeReport(precision)
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with plain_arithmetic():  # the default device stays: the user's own forward may count on it
            steps: Sequence[Callable[[], object] | None] = (
                [_prepare(backbone, calibration, report) for backbone in find_backbones(model)]
                if state_dict is None
                else _prepare_saved(model, state_dict, report)
            )
        if not report.swapped:
            why = f"it left {report.reasons()}" if report.left else _why_unknown(model)
            raise FreesamError(f"freesam.optimize found nothing to swap in {type(model).__name__}: {why}")
    except BaseException:
        for module, training in modes.items():
            module.training = training
        raise
    for step in filter(None, steps):
        step()
    whole_sam.protect_decoders(model)
    guard_saving(model)
    vars(model)["freesam_report"] = report
    _log.log(logging.WARNING if report.left else logging.INFO, "freesam.optimize %s", report)
    return model
