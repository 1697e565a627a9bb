"""Each file that cannot be loaded gets one line that names the cause."""

import os
import pathlib
import pickle

import pytest
import torch
from tiny import tiny_sam

import freesam

QKV = "image_encoder.blocks.0.attn.qkv"


def assert_refused(path, cause):
    with pytest.raises(freesam.FreesamError, match=f"{path.name}: .*{cause}") as caught:
        freesam.load(path, device="cpu")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["sam.pth", "sam.safetensors"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n<!DOCTYPE html>\n<html><body>Quota exceeded</body></html>", "HTML page"),
        (f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 375042383\n", "Git LFS"),
        ("Entry not found", "neither"),
    ],
)
def test_text_in_place_of_weights(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    assert_refused(tmp_path / name, cause)


@pytest.mark.parametrize("name", [f"{QKV}.weight", "mask_decoder.iou_token.weight"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite(tmp_path, name, value):
    state = tiny_sam().state_dict()
    state[name][0, 5] = value
    torch.save(state, tmp_path / "sam.pth")
    assert_refused(tmp_path / "sam.pth", f"{name} holds NaN or infinity")


def test_an_encoder_without_its_decoder(tmp_path):
    state = {name: tensor for name, tensor in tiny_sam().state_dict().items() if "mask_decoder" not in name}
    torch.save(state, tmp_path / "sam.pth")
    assert_refused(tmp_path / "sam.pth", "mask_decoder.* is missing")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("image_encoder.trunk.pos_embed", "SAM 2"),
        ("vision_encoder.backbone.pos_embed", "SAM 2"),
        ("detector.backbone.vision_backbone.trunk.pos_embed", "SAM 3"),
        ("image_encoder.patch_embed.seq.0.c.weight", "MobileSAM"),
    ],
)
def test_another_encoder(tmp_path, name, cause):
    torch.save({"model": {name: torch.zeros(1)}}, tmp_path / "other.pt")
    assert_refused(tmp_path / "other.pt", cause)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (f"{QKV}.lora_A.default.weight", "lora_A.default.weight is an unmerged LoRA"),
        (f"{QKV}.linear_a_q.weight", "linear_a_q.weight is an unmerged LoRA"),
        (f"{QKV}.w_a_linear_q.weight", "LoRA .* cannot be merged"),
        ("mask_decoder.hq_token.weight", "SAM-HQ"),
        ("pixel_mean", "pixel_mean is not SAM's"),
        ("classifier.weight", "unexpected tensor classifier.weight"),
    ],
)
def test_an_addition_is_never_dropped(tmp_path, name, cause):
    torch.save(tiny_sam().state_dict() | {name: torch.zeros(3, 1, 1)}, tmp_path / "sam.pth")
    assert_refused(tmp_path / "sam.pth", cause)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_pickled_model(tmp_path, zipped):
    torch.save(tiny_sam(), tmp_path / "sam.pth", _use_new_zipfile_serialization=zipped)
    assert_refused(tmp_path / "sam.pth", r"whole pickled model.*state_dict\(\)")


def test_a_pickle_that_is_not_torchs(tmp_path):
    (tmp_path / "sam.pkl").write_bytes(pickle.dumps(tiny_sam().state_dict()))
    assert_refused(tmp_path / "sam.pkl", "torch.save did not write")


def leave_a_mark(path):
    pathlib.Path(path).touch()


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
@pytest.mark.parametrize("function", [os.mkdir, pathlib.Path.touch, leave_a_mark])
def test_pickled_code_is_not_run(tmp_path, function, options):
    content = {"model": tiny_sam().state_dict(), "extra": Calls(function, (tmp_path / "ran",))}
    torch.save(content, tmp_path / "code.pth", **options)
    assert_refused(tmp_path / "code.pth", "run code")
    assert not (tmp_path / "ran").exists()


class Marker:
    def __init__(self, path):
        leave_a_mark(path)


def test_the_classes_of_training_state_are_not_called(tmp_path):
    sam = tiny_sam()
    torch.save({"model": sam.state_dict(), "log": Calls(Marker, (tmp_path / "ran",))}, tmp_path / "sam.pth")
    loaded = freesam.load(tmp_path / "sam.pth", device="cpu")
    assert torch.equal(loaded.image_encoder.pos_embed, sam.image_encoder.pos_embed)
    assert not (tmp_path / "ran").exists()
