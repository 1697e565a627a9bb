"""Finding a model's tensors in the state dict of a module that wraps it, such as a LightningModule."""

import re
import warnings

from torch import Tensor

from freesam.checkpoints.tensors import Tensors
from freesam.errors import FreesamError

_TRANSPARENT = ("module", "_orig_mod")  # of DataParallel and torch.compile, around any submodule
_LOSS = re.compile(
    r"loss|criteri|metric|(pos|class)_weight|(^|[._])(b?ce|dice|focal|tversky)[._]", re.IGNORECASE
)


def plain_name(name: str) -> str:
    """The name as it would be had no module been compiled or made parallel."""
    return ".".join(part for part in name.split(".") if part not in _TRANSPARENT)


def model_tensors(tensors: Tensors, encoder: re.Pattern[str], parts: tuple[str, ...]) -> Tensors:
    """The tensors as if the model had been saved alone. Any that may change its masks stay, to be refused.

    encoder: matches the name of the model's image encoder, with the model's prefix as its first group.
    parts: how the names of the model's own tensors begin.
    """
    names = {name: plain_name(name) for name in tensors}
    prefix = next((match[1] or "" for match in map(encoder.match, names.values()) if match), "")
    found: Tensors = {}
    beside: Tensors = {}
    for name, tensor in zip(names.values(), tensors.values(), strict=True):
        own = name.removeprefix(prefix)
        if _LOSS.search(own) and not (own.startswith(parts) or encoder.match(own)):
            continue
        add_tensor(found if own.startswith(parts) or name.startswith(prefix) else beside, own, tensor)
    if any(tensor.ndim > 1 for tensor in beside.values()):  # a layer, such as an adapter or another head
        return found | beside
    if beside:
        warnings.warn(f"ignoring the tensors beside the model: {', '.join(beside)}", stacklevel=2)
    return found


def add_tensor(tensors: Tensors, name: str, tensor: Tensor) -> None:
    """A module that was saved under two names must be the same under both."""
    if name in tensors and not tensors[name].equal(tensor):
        raise FreesamError(f"the checkpoint holds two different copies of {name}")
    tensors[name] = tensor
