"""Reading another library's linear layers, norms and MLPs into ours. The originals are never changed."""

from typing import Any

import torch
from torch import Tensor, nn

from freesam.kernels.operands import Activation
from freesam.layers.base import Layer
from freesam.layers.linear import FloatLinear
from freesam.layers.mlp import FusedMlp
from freesam.layers.unfused import Gated, InFp32, UnfusedMlp, as_norm

_LAYER_NORMS = ("torch.LayerNorm", "timm.LayerNorm", "timm.LayerNormFp32")
_RMS_NORMS = ("torch.RMSNorm", "timm.RmsNorm", "timm.RmsNormFp32")
_ACTIVATIONS = {
    Activation("gelu"): ("timm.GELU", "transformers.GELUActivation"),
    Activation("tanh_gelu"): (
        "timm.GELUTanh",
        *("transformers.GELUTanh", "transformers.PytorchGELUTanh", "transformers.NewGELUActivation"),
    ),
    Activation("quick_gelu"): ("timm.QuickGELU", "transformers.QuickGELUActivation"),
    Activation("silu"): ("torch.SiLU", "timm.Swish", "transformers.SiLUActivation"),
}


class Unsupported(Exception):
    """A block cannot be converted. The message is the reason, worded to follow "because"."""


def label(kind: type) -> str:
    """A class as `library.Name`."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def first_of(module: nn.Module, *names: str) -> Any:
    """The first of these attributes that the module has: libraries and their versions use different names."""
    for name in names:
        if hasattr(module, name):
            return getattr(module, name)
    raise Unsupported(f"its {type(module).__name__} has a layout that freesam does not know")


def present(module: nn.Module, name: str) -> Any:
    """An optional part, or None where there is none or an Identity."""
    part = getattr(module, name, None)
    return None if isinstance(part, nn.Identity) else part


def _is_known(norm: Any) -> bool:
    return label(type(norm)) in _LAYER_NORMS + _RMS_NORMS and len(norm.normalized_shape) == 1


def read_optional(module: nn.Module, name: str, device: torch.device) -> InFp32 | None:
    """A norm that not every block has. The kernels run one that they know: see `as_norm`."""
    part = present(module, name)
    return None if part is None else InFp32(read_norm(part, device) if _is_known(part) else part)


def read_norm(norm: Any, device: torch.device) -> nn.Module:
    if not _is_known(norm):
        raise Unsupported(f"its norm is {type(norm).__name__}, and freesam has only LayerNorm and RMSNorm")
    eps = torch.finfo(torch.float32).eps if norm.eps is None else norm.eps
    make = nn.RMSNorm if label(type(norm)) in _RMS_NORMS else nn.LayerNorm
    ours = make(norm.normalized_shape, eps, device=device, dtype=torch.float32)
    for name in ("weight", "bias"):
        if getattr(norm, name, None) is not None:
            getattr(ours, name).data.copy_(getattr(norm, name).detach())
    return ours


def read_linear(layers: list[Any], scale: Tensor | None = None) -> FloatLinear:
    """One layer with the outputs of all of `layers` side by side, each multiplied by its `scale`."""
    for layer in layers:
        if type(layer) not in (nn.Linear, FloatLinear) or type(layer.weight) is not nn.Parameter:
            raise Unsupported(f"it has a {label(type(layer))} that is not a plain Linear with plain weights")
    weight = torch.cat([layer.weight for layer in layers]).float()
    bias = torch.cat([x.weight.new_zeros(x.out_features) if x.bias is None else x.bias for x in layers])
    if scale is not None:
        weight, bias = weight * scale.float()[:, None], bias.float() * scale.float()
    return FloatLinear(weight, bias)


def _fused(activation: Any, gated: bool) -> Activation | None:
    """The kernels' name for an activation module, if they have it."""
    if type(activation) is nn.GELU:
        return Activation("gelu" if activation.approximate == "none" else "tanh_gelu", gated)
    kind = label(type(activation))
    return next((ours._replace(gated=gated) for ours, kinds in _ACTIVATIONS.items() if kind in kinds), None)


def _mlp_parts(block: Any) -> tuple[list[Any], Any, Any, bool]:
    """The layers in, the activation, the layer out, and whether half of the hidden channels gate the rest."""
    if not hasattr(block, "mlp"):
        return [block.intermediate.dense], block.intermediate.intermediate_act_fn, block.output.dense, False
    mlp = block.mlp
    if label(type(mlp)) == "sam2.MLP":
        return [mlp.layers[0]], mlp.act, mlp.layers[-1], False
    last = first_of(mlp, "fc2", "lin2", "weights_out", "down_proj", "proj_out")
    if hasattr(mlp, "weights_in"):
        return [mlp.weights_in], nn.SiLU(), last, True
    activation = first_of(mlp, "act", "activation_fn", "activation", "act_fn")
    for gate, value in (("fc1_g", "fc1_x"), ("gate_proj", "up_proj")):
        if hasattr(mlp, gate):
            return [getattr(mlp, gate), getattr(mlp, value)], activation, last, True
    return [first_of(mlp, "fc1", "lin1", "proj_in", "up_proj")], activation, last, hasattr(mlp, "gate_last")


def read_mlp(block: Any, scale: Tensor | None) -> Layer:
    mlp = getattr(block, "mlp", block)
    if isinstance(mlp, FusedMlp):
        return FusedMlp(read_linear([mlp.lin1]), read_linear([mlp.lin2], scale), mlp.activation)
    first, activation, last, gated = _mlp_parts(block)
    lin1, lin2 = read_linear(first), read_linear([last], scale)
    if getattr(mlp, "gate_last", False):
        half = lin1.out_features // 2
        lin1 = FloatLinear(lin1.weight.roll(half, 0), lin1.bias.roll(half, 0))
    norm = read_optional(mlp, "norm", lin1.weight.device)
    if (norm is None or as_norm(norm)) and (fused := _fused(activation, gated)):
        return FusedMlp(lin1, lin2, fused, None if norm is None else norm.module)
    if not isinstance(activation, nn.Module):
        raise Unsupported("its activation is a function, not a module")
    between = InFp32(activation) if activation.state_dict() else activation
    if gated:
        between = Gated(between)
    return UnfusedMlp(lin1, between if norm is None else nn.Sequential(between, norm), lin2)
