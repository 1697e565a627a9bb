"""`freesam.optimize` on the SAM 2 of Meta, of transformers and of freesam."""

import copy
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from kernel_cases import DEVICE
from tiny_sam2 import TINY, tiny_sam2
from tiny_vits import error, images, lively

import freesam
from freesam.layers.linear import Int8Linear
from freesam.models.family import family_of, segmenter_of

BOUNDS = {"fp32": 2e-3 if DEVICE.type == "cuda" else 2e-5, "fp16": 4e-3, "int8": 4e-2}
SHAPE = replace(TINY, channels=256)
IMAGES = images(2, 128)
PHOTO = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)


def metas():
    pytest.importorskip("sam2.build_sam")
    from metas_sam2 import metas_model

    return metas_model(SHAPE).to(DEVICE)


def transformers_own():
    transformers = pytest.importorskip("transformers", "4.56")
    widths = [TINY.width << n for n in range(4)]
    backbone = transformers.Sam2HieraDetConfig(
        hidden_size=TINY.width,
        image_size=[128, 128],
        blocks_per_stage=list(TINY.stages),
        embed_dim_per_stage=widths,
        window_size_per_stage=list(TINY.windows),
        global_attention_blocks=list(TINY.global_blocks),
    )
    grids = [[128 // n] * 2 for n in (4, 8, 16)]
    vision = transformers.Sam2VisionConfig(
        backbone_config=backbone, backbone_channel_list=widths[::-1], backbone_feature_sizes=grids
    )
    config = transformers.Sam2Config(vision_config=vision, prompt_encoder_config={"image_size": 128})
    return lively(transformers.Sam2Model(config))


@torch.no_grad()
def levels(model):
    if hasattr(model, "forward_image"):
        return model.forward_image(IMAGES)["backbone_fpn"]
    return model.get_image_embeddings(IMAGES)


def int8_layers(model):
    return [name.partition("blocks.")[2] for name, x in model.named_modules() if isinstance(x, Int8Linear)]


def loaded(precision):
    model = tiny_sam2()
    return family_of(model).convert(model, precision=precision, device=DEVICE)


def with_outliers(model):
    """A channel after each block's norms is 20 times the rest, and the next layer expects that."""
    for name, parameter in model.named_parameters():
        if re.search(r"blocks\.\d+\.(layer_)?norm[12]\.", name):
            parameter.data[3] *= 20
        elif re.search(r"blocks\.\d+\.(attn\.qkv|proj|mlp\.layers\.0|mlp\.proj_in)\.weight", name):
            parameter.data[:, 3] /= 20
    return model


@pytest.mark.parametrize("build", [metas, transformers_own])
def test_outlier_channels_are_kept(build):
    wanted = levels(with_outliers(build()))
    for precision, most in {"fp32": BOUNDS["fp32"], "int8": 0.03}.items():
        assert max(map(error, levels(freesam.optimize(with_outliers(build()), precision)), wanted)) < most


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("build", [metas, transformers_own])
def test_every_level_is_kept(build, precision):
    model = build()
    wanted = levels(model)
    assert freesam.optimize(model, precision, calibration=images(3, 128)[2:]) is model
    assert len(model.freesam_report.swapped) == sum(TINY.stages) and not model.freesam_report.left
    assert int8_layers(model) == int8_layers(loaded(precision))
    got = levels(model)
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.dtype == theirs.dtype and error(ours, theirs) < BOUNDS[precision]
    assert all(map(torch.equal, levels(pickle.loads(pickle.dumps(model))), got))


def test_metas_predictor_under_its_autocast():
    stock = metas()
    from metas_sam2 import metas_predictor

    def logits(model):
        predictor = metas_predictor(model)
        predictor.set_image(PHOTO)
        return torch.from_numpy(predictor.predict(box=np.array([5, 8, 50, 40]))[2])

    with torch.inference_mode(), torch.autocast(DEVICE.type, torch.bfloat16):
        got = logits(freesam.optimize(copy.deepcopy(stock)))
    assert error(got, logits(stock)) < BOUNDS["int8"]


def test_the_masks_and_hidden_states_of_transformers():
    stock = transformers_own()
    model = freesam.optimize(copy.deepcopy(stock), "fp32")
    prompt = {"input_boxes": torch.tensor([[[4.0, 4, 90, 70]]], device=DEVICE), "output_hidden_states": True}
    got, wanted = (one(IMAGES[:1], **prompt) for one in (model, stock))
    assert error(got.pred_masks, wanted.pred_masks) < 5 * BOUNDS["fp32"]
    for pair in zip(got.vision_hidden_states, wanted.vision_hidden_states, strict=True):
        assert error(*pair) < BOUNDS["fp32"]
    with pytest.raises(freesam.FreesamError, match="cannot be saved for from_pretrained"):
        model.save_pretrained("never written")


def test_a_block_that_pools_in_another_way_is_left():
    model = transformers_own()
    block = model.vision_encoder.backbone.blocks[-1]
    block.query_stride = block.attn.query_stride = None
    left = freesam.optimize(model).freesam_report.left
    assert list(left) == ["vision_encoder.backbone.blocks.4"] and "pool 2 x 2" in str(left)


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_our_own_fp32_model_is_converted_in_place(precision, tmp_path):
    model = tiny_sam2().to(DEVICE)
    predictor = freesam.SamPredictor(model)
    predictor.set_image(PHOTO)
    freesam.save(freesam.optimize(model, precision), tmp_path / "saved.safetensors")
    predictor.set_image(PHOTO)
    assert model.image_encoder.precision == precision and int8_layers(model) == int8_layers(loaded(precision))
    saved, original = (
        segmenter_of(other).embed([PHOTO])[0].levels[0]
        for other in (freesam.load(tmp_path / "saved.safetensors"), loaded("fp32"))
    )
    assert torch.equal(predictor.features, saved) and 0 < error(saved, original) < BOUNDS[precision]
    with pytest.raises(freesam.FreesamError, match="optimized already"):
        freesam.optimize(model)
