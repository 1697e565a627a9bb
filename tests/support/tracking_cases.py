"""A miniature SAM 2 that tracks, and a clip for it. Making the model needs the `sam2` package."""

import functools

import numpy as np
import torch

import freesam
from freesam.data import SAMPLE_IMAGE
from freesam.models.sam2.hiera import HieraShape

SMALL = HieraShape(128, 16, 1, (1, 1, 2, 1), (8, 4, 6, 3), (3,), 5)
SIZE = (60, 90)
BOX, OTHER_BOX = [10, 12, 50, 44], [48.5, 5, 85, 30]
POINT = {"points": [[30, 20]], "labels": [1]}
POINTS = {"points": [[70, 40], [20, 50]], "labels": [1, 0]}
DISC = np.hypot(*(np.indices(SIZE) - np.array([30, 45])[:, None, None])) < 17


@functools.cache
def clip(count):
    """A pan across the sample photograph."""
    photo = freesam.read_image(SAMPLE_IMAGE)[::3, ::3]
    return [photo[2 * (i % 30) :][: SIZE[0], 3 * (i % 30) :][:, : SIZE[1]].copy() for i in range(count)]


def metas_tracker(config=None, **options):
    """Meta's video predictor, with weights under which each part of the memory changes the masks."""
    import metas_sam2 as meta

    model = meta.metas_model(SMALL, config or meta.CONFIG, video=True, **options)
    generator, decoder = torch.Generator().manual_seed(1), model.sam_mask_decoder
    for name, weight in model.named_parameters():
        if name.startswith(("maskmem", "no_")) or (name.startswith("memory_") and weight.ndim == 1):
            weight.data += 0.3 * torch.randn(weight.shape, generator=generator)
        elif name.startswith("memory_attention") and "_proj" in name:
            weight.data *= 2
    for mlp in decoder.output_hypernetworks_mlps:
        mlp.layers[-1].weight.data *= 40
    decoder.iou_prediction_head.layers[-1].weight.data *= 20
    decoder.pred_obj_score_head.layers[-1].bias.data.fill_(3)
    return model


def checkpoint_of(model, folder):
    torch.save({"model": model.state_dict()}, path := folder / "small.pt")
    return path


def our_tracker(path, device, precision="fp32", settings=(), **options):
    """Our video predictor, which is also a model for `freesam.Tracker`."""
    import metas_sam2 as meta

    from freesam.sam2.build_sam import build_sam2_video_predictor

    overrides = [*meta.overrides_for(SMALL), *settings]
    return build_sam2_video_predictor(
        meta.CONFIG, path, device, "eval", overrides, precision=precision, **options
    )
