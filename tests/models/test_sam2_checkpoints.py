"""SAM 2's checkpoints in each layout, at other image sizes, and as converted files."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_sam2 import TINY, tiny_sam2

import freesam
from freesam.errors import FreesamError
from freesam.io.headers import with_checksum
from freesam.loader import read_float
from freesam.models.family import segmenter_of
from freesam.models.sam2.layouts import VIDEO_PARTS, from_metas_names
from freesam.models.sam2.sizes import SIZES

IMAGE = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
VIDEO = {"no_obj_ptr": torch.ones(1, 32), "memory_attention.layers.0.norm1.bias": torch.ones(32)}


@pytest.fixture(autouse=True)
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(SIZES, "for tests", TINY)
    torch.save(tiny_sam2().state_dict() | VIDEO, "tiny.pt")


def levels(model):
    return segmenter_of(model).embed([IMAGE])[0].levels


def assert_same(found, wanted):
    assert found.keys() == wanted.keys() and all(found[name].cpu().equal(wanted[name]) for name in wanted)


@pytest.mark.parametrize("config", ["configs/sam2.1/sam2.1_hiera_t.yaml", "configs/sam2/sam2_hiera_t.yaml"])
def test_metas_files(config, monkeypatch):
    pytest.importorskip("sam2.build_sam")
    from metas_sam2 import MINIATURE, metas_model

    monkeypatch.setitem(SIZES, "for tests", MINIATURE)
    tensors = metas_model(config=config).state_dict()
    trainers = {"model": tensors, "optimizer": {"state": {0: {"exp_avg": torch.ones(2, 2)}}}, "epoch": 3}
    for content in ({"model": tensors}, trainers, {f"module.sam.{name}": x for name, x in tensors.items()}):
        torch.save(content, "meta.pt")
        assert_same(read_float("meta.pt").state_dict(), from_metas_names(tensors))
    freesam.save(freesam.load("meta.pt"), "int8.safetensors")
    video = {
        name: x for name, x in tensors.items() if not name.startswith(("image_encoder", "sam_", "no_mem_e"))
    }
    assert_same(freesam.load("int8.safetensors").video_tensors(), video)
    assert ("no_obj_embed_spatial" in video) == ("sam2.1" in config)


@pytest.mark.weights
@pytest.mark.slow
def test_transformers_own_model_agrees_on_real_weights():
    transformers = pytest.importorskip("transformers")
    from freesam.sam2.sam2_image_predictor import SAM2ImagePredictor

    transformers.Sam2Model.from_pretrained("facebook/sam2.1-hiera-tiny").save_pretrained("images_only")
    theirs, ours = transformers.Sam2Model.from_pretrained("images_only"), read_float("images_only")
    whole = read_float("sam2.1_hiera_tiny").state_dict()
    assert_same(ours.state_dict(), {name: x for name, x in whole.items() if not name.startswith(VIDEO_PARTS)})
    predictor = SAM2ImagePredictor(ours)
    predictor.set_image(IMAGE)
    with torch.no_grad():
        wanted = theirs(predictor._transforms(IMAGE)[None], input_boxes=torch.tensor([[[0.0, 0, 512, 512]]]))
    _, scores, logits = predictor.predict(box=[0, 0, 35, 25])
    np.testing.assert_allclose(scores, wanted.iou_scores[0, 0], atol=1e-4)
    np.testing.assert_allclose(logits, wanted.pred_masks[0, 0].clamp(-32, 32), atol=2e-3)


def test_another_image_size_is_stated_once(cache_folder):
    usual, small = freesam.load("tiny.pt"), freesam.load("tiny.pt", image_size=64)
    assert (usual.image_size, small.image_size, freesam.load("tiny.pt").image_size) == (128, 64, 128)
    assert len(list(cache_folder.glob("models/*"))) == 2
    freesam.save(small, "small.safetensors")
    for model in (freesam.load("small.safetensors"), freesam.load("small.safetensors", image_size=64)):
        assert all(map(torch.equal, levels(model), levels(small)))
    assert 0 < freesam.check(model, IMAGE).embedding_error < 0.05
    with pytest.raises(FreesamError, match="image_size is fixed"):
        freesam.load("small.safetensors", image_size=128)
    freesam.save_embedding(predictor_with(small), "image.safetensors")
    with pytest.raises(FreesamError, match=r"shape \[1, 32, 4, 4\] and .* needs \[1, 32, 8, 8\] and"):
        freesam.load_embedding(freesam.SamPredictor(usual), "image.safetensors")


def predictor_with(model):
    predictor = freesam.SamPredictor(model)
    predictor.set_image(IMAGE)
    return predictor


def test_transformers_config_states_the_image_size(tmp_path, tiny_checkpoint):
    save_file(tiny_sam2().state_dict(), "model.safetensors")
    config = {"model_type": "sam2", "prompt_encoder_config": {"image_size": 64}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert freesam.load(tmp_path).image_encoder.shape == replace(TINY, image_size=64)
    assert (freesam.load("tiny.pt").image_size, freesam.load(tmp_path, image_size=96).image_size) == (128, 96)
    with pytest.raises(FreesamError, match="weights decide its shape: leave out image_size"):
        freesam.load(tiny_checkpoint, image_size=64)


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_our_own_state_dict(precision):
    model = freesam.load("tiny.pt", precision=precision)
    torch.save(model.state_dict(), "tuned.pt")
    again = freesam.load("tuned.pt", precision=precision)
    assert all(map(torch.equal, levels(again), levels(model)))
    assert_same(again.video_tensors(), VIDEO)


def test_a_converted_file_keeps_the_settings():
    model = freesam.load("tiny.pt")
    model.mask_threshold, model.sam_mask_decoder.dynamic_multimask_stability_thresh = 0.5, 0.75
    freesam.save(model.half(), "int8.safetensors")
    again = freesam.load("int8.safetensors")
    assert (again.mask_threshold, again.sam_mask_decoder.dynamic_multimask_stability_thresh) == (0.5, 0.75)
    model.sam_mask_decoder.iou_prediction_head.sigmoid_output = False
    with pytest.raises(FreesamError, match="sigmoid_output is False"):
        freesam.save(model, "int8.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"streaming": True}, "damaged or unknown.*streaming"),
        ({"stability": {}}, "damaged or unknown.*enabled"),
        ({"encoder": {"width": 16}}, "damaged or unknown.*image_size"),
        ({"video": {}}, "unexpected tensor memory_attention"),
    ],
)
def test_an_unknown_record_is_refused(change, message):
    freesam.save(freesam.load("tiny.pt"), "int8.safetensors")
    with safe_open("int8.safetensors", "pt") as file:
        metadata = file.metadata()
    metadata["freesam.architecture"] = json.dumps(json.loads(metadata["freesam.architecture"]) | change)
    save_file(load_file("int8.safetensors"), "altered.safetensors", with_checksum(metadata))
    with pytest.raises(FreesamError, match=message):
        freesam.load("altered.safetensors")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (
            "sam_mask_decoder.hf_token.weight",
            torch.ones(1, 32),
            "unexpected tensor sam_mask_decoder.hf_token",
        ),
        ("no_mem_embed", None, "missing tensor no_mem_embed"),
        ("no_obj_ptr", torch.tensor([torch.nan]), "no_obj_ptr holds NaN"),
        ("image_encoder.trunk.pos_embed_window", None, "SAM 2 checkpoint with no Hiera encoder"),
        (
            "image_encoder.trunk.blocks.4.norm2.weight",
            None,
            r"width 16 and stages \(1, 1, 2\) is no released",
        ),
    ],
)
def test_a_bad_checkpoint_is_named(name, tensor, message):
    tensors = torch.load("tiny.pt") | {name: tensor}
    torch.save({name: x for name, x in tensors.items() if x is not None}, "bad.pt")
    with pytest.raises(FreesamError, match=message):
        freesam.load("bad.pt")


def test_segment_anythings_registry_points_to_load():
    with pytest.raises(FreesamError, match=r"SAM 2 checkpoint.*freesam\.load"):
        freesam.sam_model_registry["vit_b"]("tiny.pt")
