"""Finding the vision transformers inside a model, without importing the libraries that they come from."""

from collections.abc import Iterator
from math import isqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from freesam.models.blocks.parts import label
from freesam.optimization.architectures import BY_BACKBONE, TAPPED

_STACKS = ("blocks", "layers", "layer", "encoder.layer", "encoder.layers", "model.layer", "trunk.blocks")


class Backbone(NamedTuple):
    """A module that embeds images and runs the tokens through one stack of blocks."""

    name: str  # within the user's model
    module: Any
    family: str  # a key of BY_BACKBONE
    stack: str  # the name of the blocks' container within `module`

    @property
    def blocks(self) -> Any:
        return self.module.get_submodule(self.stack)

    @property
    def library(self) -> str:
        return self.family.partition(".")[0]

    @property
    def is_hiera(self) -> bool:
        return "Hiera" in self.family

    @property
    def pads_images(self) -> bool:
        return BY_BACKBONE[self.family].pads_images

    @property
    def loops_plainly(self) -> bool:
        """Whether its `forward` gives every block the same arguments, and uses only the last one's output
        unless it is asked for hidden states. A subclass may do anything."""
        if label(type(self.module)) != self.family or self.family.endswith("Backbone"):
            return False
        if self.family == "timm.Eva":
            return not getattr(self.module, "rope_mixed", False)
        return self.library == "transformers" and BY_BACKBONE[self.family].name not in TAPPED

    @property
    def takes_patches(self) -> bool:
        return BY_BACKBONE[self.family].name == "SigLIP 2"

    def inputs_for(self, images: Tensor) -> tuple[Tensor, ...]:
        """The module's arguments for normalised images [B, C, H, W]."""
        images = images.to(next(self.module.parameters()))
        if not self.takes_patches:
            return (images,)
        side = self.module.config.patch_size
        grid = images.permute(0, 2, 3, 1).unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3)
        patches, shapes = grid.flatten(3).flatten(1, 2), torch.tensor([grid.shape[1:3]] * len(images))
        return patches, patches.new_ones(patches.shape[:2], dtype=torch.long), shapes

    def image_shape(self) -> tuple[int, int, int]:
        """Channels, height and width of the images that it was built for."""
        if self.library == "transformers":
            config = self.module.config
            channels = config.num_channels
            size = config.patch_size * isqrt(config.num_patches) if self.takes_patches else config.image_size
        else:
            stem = getattr(self.module, "trunk", self.module).patch_embed
            channels = next((m.in_channels for m in stem.modules() if isinstance(m, nn.Conv2d)), 3)
            # Meta's Hiera takes any size, and records none.
            size = getattr(stem if self.library == "timm" else self.module, "img_size", 1024)
        high, wide = (size, size) if isinstance(size, int) else size
        return channels, high, wide

    def normalised(self, pixels: Tensor) -> Tensor:
        """RGB [B, 3, H, W] from 0 to 255 on the CPU, as fp32 with the backbone's channels and statistics."""
        stated, usual = getattr(self.module, "pretrained_cfg", None) or {}, BY_BACKBONE[self.family].pixels
        mean, deviation = (
            torch.tensor(stated.get(key, values), dtype=torch.float32, device="cpu")[:, None, None]
            for key, values in zip(("mean", "std"), usual, strict=True)
        )
        index = torch.arange(self.image_shape()[0], device="cpu")
        return (pixels[:, index % 3] / 255 - mean[index % len(mean)]) / deviation[index % len(deviation)]


def find_backbones(model: nn.Module) -> Iterator[Backbone]:
    for name, module in model.named_modules():
        family = next((label(kind) for kind in type(module).__mro__ if label(kind) in BY_BACKBONE), None)
        if family is not None:
            parts = dict(module.named_modules())
            stacks = (s for s in _STACKS if isinstance(parts.get(s), nn.ModuleList | nn.Sequential))
            if stack := next(stacks, None):
                yield Backbone(name, module, family, stack)
