"""What a model family provides, and the registry of families. Imports no torch."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from freesam.errors import FreesamError

if TYPE_CHECKING:
    from pathlib import Path

    import numpy as np
    import torch

    from freesam.models.segmenter import Segmenter

Model = Any
"""A torch.nn.Module of one of the families."""

Progress = Callable[[int, int], None]
"""Called with the number of blocks converted so far, and the total."""


class Row(NamedTuple):
    location: str  # of the Family's class, as `module:name`, so that it is imported only when it is needed
    hub_ids: dict[str, str]  # by the names that `load` takes


# Keyed by the name that converted files record. Later rows are tried first.
REGISTRY = {
    "sam": Row(
        "freesam.models.sam.family:SamFamily",
        {
            "vit_b": "facebook/sam-vit-base",
            "vit_l": "facebook/sam-vit-large",
            "vit_h": "facebook/sam-vit-huge",
        },
    ),
    "sam2": Row(
        "freesam.models.sam2.family:Sam2Family",
        {
            f"sam2.1_hiera_{size}": f"facebook/sam2.1-hiera-{size.replace('_', '-')}"
            for size in ("tiny", "small", "base_plus", "large")
        },
    ),
}


class Family(Protocol):
    """Each method raises FreesamError for what it cannot take."""

    def recognizes(self, tensors: dict[str, torch.Tensor]) -> bool:
        """Whether a checkpoint is of this family."""

    def read(self, tensors: dict[str, torch.Tensor]) -> Model:
        """The checkpoint's fp32 model, on the CPU and in eval mode. The tensors may be mapped from a file."""

    def read_as(self, tensors: dict[str, torch.Tensor], stated: Mapping[str, Any]) -> Model:
        """As `read`, with facts that the weights do not reveal, such as `image_size`."""
        raise FreesamError(f"this model's weights decide its shape: leave out {', '.join(stated)}")

    def stated(self, model: Model) -> dict[str, Any]:
        """What `read_as` needs to give a model of this one's shape."""
        return {}

    def stated_beside(self, checkpoint: Path) -> dict[str, Any]:
        """What a configuration file beside a checkpoint states. The checkpoint may be another family's."""
        return {}

    def convert(
        self,
        model: Model,
        *,
        precision: str,
        device: torch.device,
        images: Sequence[np.ndarray] | None = None,
        progress: Progress | None = None,
    ) -> Model:
        """Convert a model from `read` to our layers, consuming it. int8 calibrates on `images`, if any."""

    def architecture(self, model: Model) -> dict[str, Any]:
        """What a converted file records, as JSON, of a model from `convert`. "family" is the row's name."""

    def blank(self, architecture: dict[str, Any], precision: str) -> Model:
        """An empty model to load a converted file's tensors into."""

    def owns(self, model: object) -> bool:
        """Whether a model, converted or not, is of this family."""

    def segmenter(self, model: Model) -> Segmenter:
        """The model's Segmenter. It is cheap to create, and follows later changes to the model."""

    def require_size(self, name: str, source: object, model: Model) -> None:
        """Reject a model that is not the one that `--model-type` names."""
        raise FreesamError(f"{source}: asked for as {name}, but it is a {type(model).__name__}")

    def slow_decoder_reason(self, model: Model) -> str | None:
        """Why the decoder does not run on our kernels, or None if it does."""
        return "it is the model's own"


def hub_ids() -> dict[str, str]:
    return {name: hub_id for row in REGISTRY.values() for name, hub_id in row.hub_ids.items()}


def family_named(name: object) -> Family:
    if not isinstance(name, str) or name not in REGISTRY:
        raise FreesamError(f"unknown model family {name!r} in the file: a newer freesam may read it")
    return pkgutil.resolve_name(REGISTRY[name].location)()


def families() -> Iterator[Family]:
    return map(family_named, reversed(REGISTRY))


def family_of(model: object) -> Family:
    for family in families():
        if family.owns(model):
            return family
    raise FreesamError(f"the model must be one that freesam.load gives, not {type(model).__name__}")


def segmenter_of(model: object) -> Segmenter:
    return family_of(model).segmenter(model)
