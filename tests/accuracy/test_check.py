import json
import math
import shutil
import warnings

import numpy as np
import pytest
import torch
from tiny import decisive_sam, tiny_sam

import freesam
from freesam.data import SAMPLE_IMAGE
from freesam.errors import FallbackWarning
from freesam.layers.linear import Int8Linear


@pytest.fixture
def sam(tiny_checkpoint):
    return freesam.load(tiny_checkpoint, device="cpu")


def test_a_sound_model_passes(sam):
    report = freesam.check(sam)
    assert report.passed, report
    assert report.images == 1 and report.masks > 0
    assert 0 < report.embedding_error < 0.02
    assert (report.model.precision, report.reference.precision) == ("int8", "fp32")
    assert report.model.weight_bytes < report.reference.weight_bytes
    assert str(report).endswith("\npassed")


def test_damaged_int8_weights_fail(sam):
    weights = [tensor for tensor in sam.state_dict().values() if tensor.dtype == torch.int8]
    assert weights
    sam.load_state_dict(
        {name: t // 32 * 32 if t.dtype == torch.int8 else t for name, t in sam.state_dict().items()}
    )
    report = freesam.check(sam)
    assert not report.passed
    assert "embedding_error" in report.failures
    assert str(report).endswith("\nFAILED")


def test_a_damaged_decoder_fails_on_its_masks(sam):
    sam.mask_decoder.output_upscaling[3].weight.data.neg_()
    assert freesam.check(sam).failures == ["mean_iou", "worst_iou"]


@pytest.mark.parametrize("build", [decisive_sam, tiny_sam])
@pytest.mark.parametrize("part", ["image_encoder.pos_embed", "mask_decoder.mask_tokens.weight"])
def test_nan_fails_whatever_the_thresholds(build, part):
    broken = build()
    broken.get_parameter(part).data.fill_(math.nan)
    report = freesam.check(broken, reference=build(), max_embedding_error=9, min_mean_iou=0, min_worst_iou=0)
    assert not report.passed
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["passed"] is False


def test_the_error_is_relative_to_the_references_norm():
    scaled = tiny_sam()
    scaled.image_encoder.neck[3].weight.data *= 1.04
    report = freesam.check(scaled, reference=tiny_sam())
    assert report.embedding_error == pytest.approx(0.04, rel=1e-4)
    assert report.failures == ["embedding_error"]
    assert (report.masks, report.mean_iou) == (0, None)
    assert "not measured" in str(report)
    assert freesam.check(scaled, reference=tiny_sam(), max_embedding_error=0.05).passed
    assert freesam.check(scaled, np.full((50, 50, 3), (9, 99, 199), np.uint8), reference=tiny_sam()).passed


def test_images_may_be_arrays_files_and_folders(sam, tiny_checkpoint, tmp_path):
    for name in ["a.jpg", "b.jpg"]:
        shutil.copy(SAMPLE_IMAGE, tmp_path / name)
    one = freesam.check(sam, str(SAMPLE_IMAGE))
    images = iter([freesam.read_image(SAMPLE_IMAGE), SAMPLE_IMAGE, tmp_path])
    four = freesam.check(sam, images, reference=tiny_checkpoint)
    assert (four.images, four.masks) == (4, 4 * one.masks)
    assert four.embedding_error == pytest.approx(one.embedding_error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "pass its float original"),
        ({"images": []}, "images is empty"),
        ({"reference": tiny_sam(img_size=64)}, "64 pixels"),
        ({"reference": tiny_sam(out_chans=16)}, "the reference's embedding"),
    ],
)
def test_a_check_that_cannot_be_made_is_refused(options, message):
    with pytest.raises(freesam.FreesamError, match=message):
        freesam.check(tiny_sam(), **options)


@pytest.mark.gpu
def test_a_gpu_compares_with_fp16_and_reports_its_memory(tiny_checkpoint):
    report = freesam.check(freesam.load(tiny_checkpoint, device="cuda"))
    assert report.passed, report
    assert report.reference.precision == "fp16"
    assert report.model.working_bytes > 0


@pytest.mark.weights
@pytest.mark.slow
def test_real_vit_b_passes_with_room_to_spare():
    report = freesam.check(freesam.load("vit_b"))
    assert report.passed, report
    assert report.masks >= 3
    assert report.embedding_error < 0.015
    assert report.mean_iou > 0.99


def test_layers_that_are_measured_alone_report_no_fallback(sam, monkeypatch):
    """On a Hopper GPU, an MLP's second layer is too wide for the fast quantization that it never needs."""
    forward = Int8Linear.forward

    def warns_alone(layer, x, **fused):
        if not fused:
            alone.append(layer)
            warnings.warn("a slower kernel runs", FallbackWarning, stacklevel=1)
        return forward(layer, x, **fused)

    alone = []
    monkeypatch.setattr(Int8Linear, "forward", warns_alone)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "a slower kernel runs")
        assert freesam.check(sam).passed and alone
