"""Running the mask generator beside segment-anything's."""

import numpy as np
import pytest
import segment_anything
import torch
from PIL import Image
from pycocotools import mask as coco
from segment_anything.utils import amg
from tiny import decisive_sam

from freesam.automatic_mask_generator import SamAutomaticMaskGenerator

LOOSE = {"points_per_side": 3, "pred_iou_thresh": 0.0, "stability_score_thresh": 0.0}


@torch.no_grad()
def blob_sam():
    """A tiny model whose masks are a few patches of the picture, and not noise all over it."""
    sam = decisive_sam()
    decoder = sam.mask_decoder
    for layer in decoder.output_upscaling[::3]:  # one logit for a whole patch
        layer.weight.copy_(layer.weight[..., :1, :1].clone())
    layer.weight[:, 0], layer.bias[0] = 0, 10  # a constant channel, through which each token gets an offset
    ends = [mlp.layers[-1] for mlp in decoder.output_hypernetworks_mlps[1:]]
    for end in ends:
        end.weight[0], end.bias[0] = 0, 0
    predictor = segment_anything.SamPredictor(sam)
    predictor.set_image(picture())
    _, _, logits = predictor.predict(np.array([[65, 45]]), np.array([1]))
    for end, values in zip(ends, logits, strict=True):
        end.bias[0] = -float(np.quantile(values[:20], 0.9)) / 10
    return sam


def picture(height=90, width=130, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def as_mask(segmentation):
    if isinstance(segmentation, np.ndarray):
        return segmentation
    if isinstance(segmentation["counts"], str):
        return coco.decode(segmentation).astype(bool)
    assert all(type(count) is int for count in segmentation["counts"])
    return amg.rle_to_mask(segmentation)


def assert_same(got, want, pixels=2):
    """The same records in the same order, but for `pixels` whose logit rounds across the threshold."""
    assert len(got) == len(want)
    for ours, theirs in zip(got, want, strict=True):
        assert [(key, type(ours[key])) for key in ours] == [(key, type(theirs[key])) for key in theirs]
        mask, wanted = as_mask(ours["segmentation"]), as_mask(theirs["segmentation"])
        assert (mask.dtype, mask.shape) == (wanted.dtype, wanted.shape)
        assert (mask != wanted).sum() <= pixels
        assert ours["area"] == mask.sum()
        assert all(type(value) is int for value in ours["bbox"] + ours["crop_box"])
        for key in ("bbox", "crop_box", "point_coords"):
            assert ours[key] == theirs[key]
        assert ours["predicted_iou"] == pytest.approx(theirs["predicted_iou"], abs=1e-4)
        assert ours["stability_score"] == pytest.approx(theirs["stability_score"], abs=5e-3, nan_ok=True)


def both(sam, image, **settings):
    kinds = SamAutomaticMaskGenerator, segment_anything.SamAutomaticMaskGenerator
    return [kind(sam, **LOOSE | settings).generate(image) for kind in kinds]
