"""Refusing to save an optimized model for `from_pretrained`, which would reload it with random blocks.

Its state dict has freesam's names and int8 weights, and those loaders only log the names that they miss.
"""

import inspect
from typing import Any, NoReturn

from torch import nn

from freesam.errors import FreesamError
from freesam.layers.base import Layer

# Each module, and its function that writes a state dict for the library's own loader.
_SAVERS = {
    "transformers.modeling_utils": "save_pretrained",
    "huggingface_hub.hub_mixin": "save_pretrained",
    "timm.models._hub": "save_for_hf",
}


def refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise FreesamError(
        "after freesam.optimize, a model cannot be saved for from_pretrained or the Hub, since its library "
        "cannot read freesam's weights: save it before freesam.optimize, or save its state_dict(), and later "
        "pass that to freesam.optimize as state_dict="
    )


def guard_saving(model: nn.Module) -> None:
    """Make each module that holds our layers raise early, before it creates a folder or a repository."""
    for module in model.modules():
        saves = any(
            kind.__module__ in _SAVERS for kind in type(module).__mro__ if "save_pretrained" in vars(kind)
        )
        if saves and any(isinstance(part, Layer) for part in module.modules()):
            vars(module).update(save_pretrained=refuse_saving, push_to_hub=refuse_saving)


class NotForPretrained(Layer):
    """Blocks the savers that `guard_saving` cannot reach.

    Those are timm's, which is a function, and the methods of a model around the one that was optimized. They
    call the same `state_dict()` that users may, so only the call stack tells them apart.
    """

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        frame = inspect.currentframe()
        while frame is not None:
            if _SAVERS.get(frame.f_globals.get("__name__", "")) == frame.f_code.co_name:
                refuse_saving()
            frame = frame.f_back
        super()._save_to_state_dict(*args, **kwargs)
