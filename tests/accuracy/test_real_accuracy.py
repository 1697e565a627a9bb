"""Real weights against fp32: ViT-B, with limits that plain W8A8 does not meet, and SAM 2.1 tiny."""

import numpy as np
import pytest
import torch
from kernel_cases import DEVICE
from torch import nn

import freesam
from freesam.data import SAMPLE_IMAGE
from freesam.int8_ops import LLMInt8Linear
from freesam.kernels.cpu.native import library
from freesam.loader import read_float
from freesam.sam2.sam2_image_predictor import SAM2ImagePredictor

pytestmark = pytest.mark.weights

ERROR, IOU = 0.009, 0.997
BOXES = [
    (200, 92, 375, 198),
    (322, 62, 428, 328),
    (170, 18, 410, 300),
    (75, 70, 480, 390),
    (194, 228, 260, 308),
]


def mean_iou(masks, true_masks):
    return np.mean([(a & b).sum() / (a | b).sum() for a, b in zip(masks, true_masks, strict=True)])


def predict(sam):
    predictor = freesam.SamPredictor(sam)
    predictor.set_image(SAMPLE_IMAGE)
    return predictor.features, [predictor.predict(box=box, multimask_output=False)[0] for box in BOXES]


@pytest.fixture(scope="module")
def distance():
    """A model's embedding error and mean mask IoU."""
    true_embedding, true_masks = predict(read_float("vit_b").to(DEVICE))

    def measure(sam):
        embedding, masks = predict(sam)
        return float((embedding - true_embedding).norm() / true_embedding.norm()), mean_iou(masks, true_masks)

    return measure


@pytest.mark.slow
def test_int8_keeps_the_embedding_and_the_masks(distance):
    error, iou = distance(freesam.load("vit_b", device=DEVICE))
    assert error < ERROR and iou > IOU


@pytest.mark.slow
def test_plain_w8a8_would_not_pass(distance):
    sam = read_float("vit_b")
    for name, layer in list(sam.image_encoder.named_modules()):
        if isinstance(layer, nn.Linear):
            sam.image_encoder.set_submodule(name, LLMInt8Linear(layer, threshold=0))
    with torch.no_grad():
        error, _ = distance(sam.to(DEVICE))
    assert error > 2 * ERROR


@pytest.mark.slow
def test_int8_keeps_every_level_and_the_masks_of_sam2():
    def predict_with(precision):
        predictor = SAM2ImagePredictor(freesam.load("sam2.1_hiera_tiny", device=DEVICE, precision=precision))
        predictor.set_image(SAMPLE_IMAGE)
        masks = predictor.predict(box=BOXES, multimask_output=False)[0] > 0
        return [predictor.get_image_embedding(), *predictor._features["high_res_feats"]], masks

    (levels, masks), (true_levels, true_masks) = predict_with("int8"), predict_with("fp32")
    errors = [float((x - true).norm() / true.norm()) for x, true in zip(levels, true_levels, strict=True)]
    in_bf16 = DEVICE.type == "cpu" and getattr(library.current(), "name", None) == "amx"
    assert errors[0] < 0.02 and max(errors[1:]) < (0.02 if in_bf16 else 0.006)
    assert mean_iou(masks, true_masks) > 0.995
