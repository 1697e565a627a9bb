"""The encoder that the registry builds when a fork is installed, whose predictor expects a tuple."""

import copy
import warnings
from typing import Any

import torch
from segment_anything.modeling import ImageEncoderViT
from torch import Tensor
from torch.utils._pytree import tree_map_only

from freesam.errors import FallbackWarning
from freesam.kernels import dispatch
from freesam.layers.graph import can_replay
from freesam.layers.linear import WEIGHT_DTYPES
from freesam.models.sam.modules import FusedImageEncoder
from freesam.torch_state import without_autocast


class ForkImageEncoder(FusedImageEncoder):
    """Runs the installed encoder's `forward` over our modules, and gives its results in fp32."""

    runs_forks_forward = True  # for `forks.embed`, which asks for the embedding only

    @torch.compiler.disable
    def forward(self, x: Tensor, *, embedding_only: bool = False) -> Any:
        if embedding_only:
            return super().forward(x)
        self._check(x)
        if can_replay(x.device):
            message = "intermediate features turn the encoder's CUDA graph off: freesam.SamPredictor keeps it"
            warnings.warn(message, FallbackWarning, stacklevel=2)
        dtype = dispatch.activation_dtype(WEIGHT_DTYPES[self.precision], x.device)
        with torch.no_grad(), without_autocast(x.device):
            # Adding fp32 positions would widen the tokens for every block.
            view: Any = copy.copy(self)
            view._parameters = {"pos_embed": None if self.pos_embed is None else self.pos_embed.to(dtype)}
            return tree_map_only(Tensor, Tensor.float, ImageEncoderViT.forward(view, x.to(dtype)))
