"""The builders: configs, overrides and checkpoints."""

import importlib.machinery
import importlib.util
from dataclasses import replace

import pytest
import torch
import yaml
from tiny_sam2 import TINY, tiny_sam2

import freesam
from freesam.errors import FreesamError
from freesam.models.sam2.sizes import SIZES
from freesam.sam2 import config
from freesam.sam2.build_sam import build_sam2, build_sam2_video_predictor

LETTERS = {"t": "tiny", "s": "small", "b+": "base_plus", "l": "large"}
TRUNK = {
    "_target_": "sam2.modeling.backbones.hieradet.Hiera",
    "embed_dim": 16,
    "stages": [1, 1, 2, 1],
    "window_spec": [8, 4, 6, 3],
    "global_att_blocks": [3],
    "window_pos_embed_bkg_spatial_size": [5, 5],
}
MODEL = {"image_size": 128, "image_encoder": {"trunk": TRUNK, "neck": {"d_model": 32}}, "num_maskmem": 7}
EXTRA = "++model.sam_mask_decoder_extra_args.dynamic_multimask_"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.yaml").write_text(yaml.safe_dump({"model": MODEL}))
    torch.save({"model": tiny_sam2().state_dict()}, "own.pt")


def installed_in(folder, monkeypatch):
    spec = importlib.machinery.ModuleSpec("sam2", None, is_package=True)
    spec.submodule_search_locations.append(str(folder))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: folder and spec)


@pytest.mark.parametrize("letter", LETTERS)
@pytest.mark.parametrize("has_metas_files", [False, True])
def test_every_name_of_a_released_config(letter, has_metas_files, monkeypatch):
    if has_metas_files:
        pytest.importorskip("sam2.build_sam")
    else:
        installed_in(None, monkeypatch)
    folders = "configs/sam2.1/sam2.1", "configs/sam2/sam2", "sam2", "sam2.1", "/gone/sam2/configs/sam2.1"
    names = [f"{start}_hiera_{letter}{end}" for start in folders for end in (".yaml", "")]
    for name in (*names, f"sam2.1_hiera_{LETTERS[letter]}"):
        assert config.shape_of(config.with_overrides(config.read_config(name), [])) == SIZES[LETTERS[letter]]


def test_medsam2s_config():
    shape = config.shape_of(config.read_config("configs/sam2.1_hiera_t512.yaml"))
    assert shape == replace(SIZES["tiny"], image_size=512)


def test_a_users_own_config(tmp_path, monkeypatch):
    trainer = {"scratch": {"side": 128}, "trainer": {"model": MODEL | {"image_size": "${scratch.side}"}}}
    (tmp_path / "package/configs").mkdir(parents=True)
    (tmp_path / "package/configs/sam2.1_hiera_t.yaml").write_text(yaml.safe_dump(trainer))
    (tmp_path / "package/sam2_hiera_l.yaml").write_text("configs/sam2/sam2_hiera_l.yaml")
    installed_in(tmp_path / "package", monkeypatch)
    for name in ("own.yaml", tmp_path / "own.yaml", f"/{tmp_path}/own.yaml", "configs/sam2.1_hiera_t"):
        model = build_sam2(name, "own.pt", "cpu", spare=1)
        assert (model.image_encoder.shape, model.image_encoder.precision) == (TINY, "int8")
    assert not any(module.training for module in model.modules())
    assert config.shape_of(config.read_config("sam2_hiera_l.yaml")) == SIZES["large"]


def test_overrides():
    def built(*overrides, **options):
        return build_sam2("own.yaml", "own.pt", hydra_overrides_extra=overrides, precision="fp32", **options)

    def stability(model):
        return [getattr(model.sam_mask_decoder, name) for name in config.STABILITY]

    video = "++model.fill_hole_area=8", "model.non_overlap_masks=true", "+model.compile_image_encoder=True"
    assert built("++model.image_size=64", *video).sam_prompt_encoder.mask_input_size == (16, 16)
    assert stability(built()) == [True, 0.05, 0.98]
    assert stability(built(apply_postprocessing=False)) == [False, 0.05, 0.98]
    own = f"{EXTRA}via_stability=true", f"{EXTRA}stability_thresh=0.5"
    assert stability(built(*own, apply_postprocessing=False)) == [True, 0.05, 0.5]
    assert built(mode="train").sam_mask_decoder.training


def test_without_a_checkpoint_the_model_takes_a_state_dict():
    model, trained = build_sam2("own.yaml", device="cpu"), tiny_sam2()
    images = torch.ones(1, 3, 128, 128)
    assert all(level.isfinite().all() for level in model.image_encoder(images))
    model.load_state_dict(trained.state_dict() | {"obj_ptr_proj.layers.0.bias": torch.ones(32)})
    assert all(map(torch.equal, model.image_encoder(images), trained.image_encoder(images)))
    assert model.state_dict()["obj_ptr_proj.layers.0.bias"].sum() == 32


def test_a_converted_file_needs_no_config():
    freesam.save(build_sam2("own.yaml", "own.pt"), "own.safetensors")
    for name in (None, "own.yaml"):
        assert build_sam2(name, "own.safetensors").image_encoder.shape == TINY
    with pytest.raises(FreesamError, match=r"asked for as Hiera large at 1024 pixels, but it is HieraShape"):
        build_sam2("sam2_hiera_l.yaml", "own.safetensors")


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("sam2_hiera_x.yaml", None, "unknown config 'sam2_hiera_x.yaml'"),
        (3, None, "not int"),
        ("own.pt", None, r"own\.pt: not YAML"),
        (
            "sam2_hiera_t512.yaml",
            None,
            "asked for as Hiera tiny at 512 pixels, but it has an encoder of width 16",
        ),
        (None, None, "no released SAM 2's: give its config"),
        ("own.yaml", "++model.imagesize=512", "imagesize=512' is not one that freesam knows"),
        ("own.yaml", "++model.image_size=100", "multiple of 32, not 100"),
        ("own.yaml", "++model.image_size=big", "image_size must be in whole numbers"),
        ("own.yaml", "++model.image_size=[1]", "image_size must be in whole numbers"),
        ("own.yaml", "++model.pred_obj_scores=false", "pred_obj_scores is False"),
        ("own.yaml", "++model.image_encoder.trunk.window_spec=[8]", "four stages"),
    ],
)
def test_a_bad_config_is_named(name, override, message):
    with pytest.raises(FreesamError, match=message):
        build_sam2(name, "own.pt", hydra_overrides_extra=[override] if override else [])


def test_other_models_are_refused(tiny_checkpoint, tmp_path):
    with pytest.raises(FreesamError, match="is not a SAM 2"):
        build_sam2("sam2_hiera_t.yaml", tiny_checkpoint)
    (tmp_path / "edgetam.yaml").write_text("model: {image_encoder: {trunk: {_target_: TimmBackbone}}}")
    with pytest.raises(FreesamError, match="not the config of a SAM 2 with a Hiera encoder"):
        build_sam2("edgetam.yaml")
    with pytest.raises(FreesamError, match="num_maskmem is 3, and freesam only runs 7"):
        build_sam2_video_predictor("own.yaml", "own.pt", hydra_overrides_extra=["++model.num_maskmem=3"])
