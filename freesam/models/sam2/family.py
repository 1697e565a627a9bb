"""SAM 2's row of the registry."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from freesam.checkpoints.tensors import Tensors
from freesam.models.decoder.runner import runner_of
from freesam.models.family import Family, Model, Progress
from freesam.models.sam.relatives import is_sam3
from freesam.models.sam2 import layouts, record, sizes
from freesam.models.sam2.convert import convert_encoder
from freesam.models.sam2.model import Sam2
from freesam.models.sam2.read import read_sam2
from freesam.models.sam2.segmenter import Sam2Segmenter
from freesam.quantize.synthetic import synthetic_image
from freesam.torch_state import torch_defaults


class Sam2Family(Family):
    architecture = staticmethod(record.architecture_of)
    blank = staticmethod(record.blank_sam2)
    stated_beside = staticmethod(sizes.stated_beside)

    def recognizes(self, tensors: Tensors) -> bool:
        return any(map(layouts.ENCODER.match, tensors)) and not is_sam3(tensors)

    def read(self, tensors: Tensors) -> Sam2:
        return read_sam2(tensors, {})

    def read_as(self, tensors: Tensors, stated: Mapping[str, Any]) -> Sam2:
        return read_sam2(tensors, stated)

    def stated(self, model: Model) -> dict[str, Any]:
        return asdict(model.image_encoder.shape)

    @torch_defaults()
    def convert(
        self,
        model: Model,
        *,
        precision: str,
        device: torch.device,
        images: Sequence[np.ndarray] | None = None,
        progress: Progress | None = None,
    ) -> Sam2:
        squares = None
        if precision == "int8":
            side = model.image_size
            pictures = images or [synthetic_image(side, side).permute(1, 2, 0).numpy()]
            squares = self.segmenter(model).prepare(pictures)
        model.image_encoder = convert_encoder(
            model.image_encoder,
            squares,
            precision=precision,
            device=device,
            compensate=bool(images),
            progress=progress,
        )
        return model.to(device).eval()

    def owns(self, model: object) -> bool:
        return isinstance(model, Sam2)

    def segmenter(self, model: Model) -> Sam2Segmenter:
        return Sam2Segmenter(model)

    def slow_decoder_reason(self, model: Model) -> str | None:
        return runner_of(model).unsupported_reason
