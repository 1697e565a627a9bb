"""Finding the vision transformers inside a model, without importing the libraries that they come from."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from freesam.models.blocks.parts import label

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CENTRED = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)

# For each class, the mean and deviation by which its checkpoints usually normalise pixels from 0 to 1.
_PIXELS = {
    "freesam.HieraEncoder": _IMAGENET,
    "sam2.Hiera": _IMAGENET,
    "segment_anything.ImageEncoderViT": _IMAGENET,
    "segment_anything_hq.ImageEncoderViT": _IMAGENET,
    "timm.VisionTransformer": _CENTRED,
    "timm.VisionTransformerSAM": _IMAGENET,
    "transformers.Dinov2Backbone": _IMAGENET,
    "transformers.Dinov2Model": _IMAGENET,
    "transformers.Dinov2WithRegistersModel": _IMAGENET,
    "transformers.Sam2HieraDetModel": _IMAGENET,
    "transformers.SamVisionEncoder": _IMAGENET,
    "transformers.ViTModel": _CENTRED,
}
_STACKS = ("blocks", "layers", "encoder.layer", "trunk.blocks")


class Backbone(NamedTuple):
    """A module that embeds images and runs the tokens through one stack of blocks."""

    name: str  # within the user's model
    module: Any
    family: str  # a key of _PIXELS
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
        """As SAM 1 does."""
        return self.family.endswith(("SAM", ".SamVisionEncoder", ".ImageEncoderViT"))

    def image_shape(self) -> tuple[int, int, int]:
        """Channels, height and width of the images that it was built for."""
        if self.library == "transformers":
            channels, size = self.module.config.num_channels, self.module.config.image_size
        else:
            stem = getattr(self.module, "trunk", self.module).patch_embed
            channels = next((m.in_channels for m in stem.modules() if isinstance(m, nn.Conv2d)), 3)
            # Meta's Hiera takes any size, and records none.
            size = getattr(stem if self.library == "timm" else self.module, "img_size", 1024)
        high, wide = (size, size) if isinstance(size, int) else size
        return channels, high, wide

    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        stated = getattr(self.module, "pretrained_cfg", None) or {}
        mean, deviation = _PIXELS[self.family]
        return tuple(stated.get("mean", mean)), tuple(stated.get("std", deviation))


def find_backbones(model: nn.Module) -> Iterator[Backbone]:
    for name, module in model.named_modules():
        family = next((label(kind) for kind in type(module).__mro__ if label(kind) in _PIXELS), None)
        if family is not None:
            parts = dict(module.named_modules())
            stacks = (s for s in _STACKS if isinstance(parts.get(s), nn.ModuleList | nn.Sequential))
            if stack := next(stacks, None):
                yield Backbone(name, module, family, stack)
