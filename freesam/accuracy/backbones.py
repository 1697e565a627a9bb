"""`check` for an optimized model of another library: its vision transformers against the original's."""

import math
from collections.abc import Iterable
from statistics import fmean

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from freesam.accuracy.meter import Meter
from freesam.accuracy.report import CheckReport, ImageScore
from freesam.errors import FreesamError
from freesam.layers.base import Layer
from freesam.optimization.backbones import Backbone, find_backbones

_ERROR = 0.1  # a cosine similarity of 0.995
_LISTED = 5


class _Side:
    def __init__(self, model: nn.Module) -> None:
        self.backbones = list(find_backbones(model))
        modules = nn.ModuleList(one.module for one in self.backbones)
        self.device = next(model.parameters(), torch.empty(0)).device
        self.meter = Meter(modules, self.device)

    def outputs(self, image: np.ndarray) -> list[Tensor]:
        """Every floating-point tensor that the backbones give, before timm's classifier."""
        inputs = [(one.module, one.inputs_for(_prepared(image, one))) for one in self.backbones]
        for _ in range(self.meter.runs):
            self.meter.start()
            results = [getattr(module, "forward_features", module)(*given) for module, given in inputs]
            self.meter.stop()
        return [
            x.cpu().double() for x in tree_leaves(results) if isinstance(x, Tensor) and x.is_floating_point()
        ]


def _prepared(image: np.ndarray, backbone: Backbone) -> Tensor:
    _, high, wide = backbone.image_shape()
    resized = np.array(Image.fromarray(image).resize((wide, high), Image.Resampling.BILINEAR))
    return backbone.normalised(torch.from_numpy(resized).permute(2, 0, 1)[None])


def check_backbones(
    model: nn.Module, reference: object, images: Iterable[tuple[str, np.ndarray]], most: float | None
) -> CheckReport:
    """images: each with its name. most: the largest mean error that passes."""
    if not isinstance(reference, nn.Module) or any(isinstance(x, Layer) for x in reference.modules()):
        raise FreesamError(
            "optimize works in place: pass a deep copy of the model from before it as reference="
        )
    ours, theirs, scores = _Side(model), _Side(reference), []
    if [one.family for one in ours.backbones] != [one.family for one in theirs.backbones]:
        raise FreesamError(
            f"the reference, a {type(reference).__name__}, does not have the model's vision transformers"
        )
    if any(one.module.training for one in theirs.backbones):
        raise FreesamError("the reference is in training mode: call reference.eval()")
    for name, image in images:
        got, wanted = ours.outputs(image), theirs.outputs(image)
        if [x.shape for x in got] != [x.shape for x in wanted]:
            raise FreesamError("the reference's outputs have other shapes than the model's")
        errors = torch.stack([(x - true).norm() / true.norm() for x, true in zip(got, wanted, strict=True)])
        scores.append(ImageScore(name=name, embedding_error=float(errors.max()), worst_iou=None))
    worst = sorted(scores, key=lambda x: -math.inf if math.isnan(x.embedding_error) else -x.embedding_error)
    return CheckReport(
        device=str(ours.device),
        images=len(scores),
        masks=0,
        embedding_error=fmean(score.embedding_error for score in scores),
        mean_iou=None,
        worst_iou=None,
        max_embedding_error=_ERROR if most is None else most,
        min_mean_iou=0,
        min_worst_iou=0,
        model=ours.meter.cost(),
        reference=theirs.meter.cost(),
        worst_images=tuple(worst[:_LISTED]),
        _has_masks=False,
    )
