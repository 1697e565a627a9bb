"""A freesam model's own `state_dict()`, as training scripts save it."""

import numpy as np
import pytest
import torch
import toy_family
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from tiny import decisive_sam, tiny_sam
from torch import nn

import freesam
from freesam.loader import checkpoint_of, convert_checkpoint
from freesam.models import family

IMAGE = np.random.default_rng(0).integers(256, size=(60, 90, 3), dtype=np.uint8)
QKV = "image_encoder.blocks.0.attn.qkv"


def logits(sam):
    predictor = freesam.SamPredictor(sam)
    predictor.set_image(IMAGE)
    return predictor.predict(box=[5, 5, 70, 50], return_logits=True)[0]


def trained(sam):
    optimizer, before = torch.optim.Adam(sam.mask_decoder.parameters()), logits(sam)
    features = sam.image_encoder(sam.preprocess(torch.tensor(IMAGE).permute(2, 0, 1))[None])
    prompts = sam.prompt_encoder(None, torch.tensor([[5.0, 5, 70, 50]]), None)
    sam.mask_decoder(features, sam.prompt_encoder.get_dense_pe(), *prompts, True)[0].mean().backward()
    optimizer.step()
    assert not np.array_equal(logits(sam), before)
    return sam, optimizer


def lightning(sam, **others):
    return {"state_dict": nn.ModuleDict({**others, "model": sam}).state_dict(), "epoch": 1}


def bce():
    return nn.BCEWithLogitsLoss(pos_weight=torch.ones(1, 1, 1))


def compiled(sam):
    return {f"module.{k.replace('encoder.', 'encoder._orig_mod.')}": v for k, v in sam.state_dict().items()}


WRITERS = {
    "bare": lambda sam, _, path: torch.save(sam.state_dict(), path),
    "safetensors": lambda sam, _, path: save_file(sam.state_dict(), path, {"format": "pt"}),
    "legacy": lambda sam, _, path: torch.save(sam.state_dict(), path, _use_new_zipfile_serialization=False),
    "nested": lambda sam, optimizer, path: torch.save(
        {"model": sam.state_dict(), "optimizer": optimizer.state_dict(), "loss": np.float64(1)}, path
    ),
    "any key": lambda sam, optimizer, path: torch.save(
        {"sam": sam.state_dict(), "optimizer": optimizer.state_dict(), "best": {"iou": torch.ones(1)}}, path
    ),
    "compiled": lambda sam, _, path: save_file(compiled(sam), path),
    "lightning": lambda sam, _, path: torch.save(lightning(sam, criterion=bce()), path),
}


@pytest.mark.filterwarnings("error:.*(ignoring|cached)")
@pytest.mark.parametrize("precision", ["int8", "fp16", "bf16", "fp32"])
def test_it_gives_the_masks_of_the_model_that_saved_it(tiny_checkpoint, tmp_path, precision):
    sam, optimizer = trained(freesam.load(tiny_checkpoint, device="cpu", precision=precision))
    for name, write in WRITERS.items():
        write(sam, optimizer, tmp_path / name)
        read = freesam.load(tmp_path / name, device="cpu", precision=precision)
        (tmp_path / name).write_bytes(bytes((tmp_path / name).stat().st_size))
        assert str(read) == str(sam) and not any(module.training for module in read.modules())
        assert np.array_equal(logits(read), logits(sam)), name


@settings(max_examples=8)
@given(heads=st.integers(1, 3), size=st.sampled_from([14, 32, 80]), ratio=st.floats(0.5, 4))
def test_any_width_comes_back_from_its_padded_int8_matrices(tmp_path_factory, heads, size, ratio):
    sam = freesam.optimize(tiny_sam(embed_dim=heads * size, num_heads=heads, mlp_ratio=ratio))
    path = tmp_path_factory.mktemp("state") / "sam.pth"
    torch.save(sam.state_dict(), path)
    assert np.array_equal(logits(freesam.load(path, device="cpu")), logits(sam))


def test_any_family_gets_its_int8_state_dict_back(tmp_path, monkeypatch):
    monkeypatch.setitem(family.REGISTRY, "toy", toy_family.ROW)
    torch.save(toy_family.Toy().state_dict(), tmp_path / "float.pth")
    state = freesam.load(tmp_path / "float.pth", device="cpu").state_dict()
    torch.save(state, tmp_path / "int8.pth")
    read = freesam.load(tmp_path / "int8.pth", device="cpu")
    torch.testing.assert_close(read.state_dict(), state, rtol=0, atol=0)


def test_an_int8_state_dict_serves_like_a_converted_file(tmp_path, cache_folder):
    sam, path = freesam.optimize(decisive_sam(depth=12, embed_dim=32)), tmp_path / "tuned.pth"
    torch.save(sam.state_dict(), path)
    read = freesam.sam_model_registry["vit_b"](path)
    assert checkpoint_of(read) is None and not list(cache_folder.rglob("*.safetensors"))
    freesam.save(trained(read)[0], tmp_path / "again")
    assert np.array_equal(logits(freesam.load(tmp_path / "again", device="cpu")), logits(read))
    with pytest.raises(freesam.FreesamError, match=r"tuned\.pth holds int8 weights"):
        freesam.load(path, device="cpu", precision="fp16")
    with pytest.raises(freesam.FreesamError, match=r"tuned\.pth holds int8 weights"):
        convert_checkpoint(path, device=torch.device("cpu"))


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("weight", lambda x: x.float(), "weight is torch.float32, not torch.int8"),
        ("weight", lambda x: x[:, :64], f"wrongly shaped tensor {QKV}.weight"),
        ("scales", lambda x: x * torch.nan, f"NaN or infinity in tensor {QKV}.scales"),
        ("shift", lambda x: None, f"unexpected tensor {QKV}"),
    ],
)
def test_a_damaged_int8_layer_is_named(tmp_path, part, change, message):
    state = freesam.optimize(tiny_sam()).state_dict()
    state[f"{QKV}.{part}"] = change(state[f"{QKV}.{part}"])
    torch.save({name: tensor for name, tensor in state.items() if tensor is not None}, tmp_path / "bad.pth")
    with pytest.raises(freesam.FreesamError, match=f"bad.pth: .*{message}"):
        freesam.load(tmp_path / "bad.pth", device="cpu")


@pytest.mark.filterwarnings("error:ignoring")
@pytest.mark.parametrize("prefix", ["", "model.", "model.sam.", "model_with_loss.", "_orig_mod.net."])
@pytest.mark.parametrize(
    "name",
    ["loss_fn.weight", "criterion.pos_weight", "seg.dice.class_weight", "ce.weight", "val_metrics.confmat"],
)
def test_a_losss_tensors_are_left_out(tmp_path, prefix, name):
    sam = tiny_sam()
    state = {name: torch.ones(2, 2)} | sam.state_dict(prefix=prefix) | {prefix + name: torch.ones(2)}
    torch.save({"state_dict": state}, tmp_path / "last.ckpt")
    read = freesam.load(tmp_path / "last.ckpt", device="cpu", precision="fp32")
    torch.testing.assert_close(read.state_dict(), sam.state_dict(), rtol=0, atol=0)


def test_a_loss_of_another_name_is_left_out_with_a_warning(tmp_path):
    torch.save(lightning(tiny_sam(), objective=nn.CrossEntropyLoss(torch.ones(2))), tmp_path / "last.ckpt")
    with pytest.warns(UserWarning, match=r"ignoring the tensors beside the model: objective\.weight"):
        freesam.load(tmp_path / "last.ckpt", device="cpu", precision="fp32")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda sam: lightning(sam, adapter=nn.Conv2d(3, 3, 1), loss=bce()), "unexpected tensor adapter"),
        (lambda sam: lightning(sam, teacher=tiny_sam(1)), "unexpected tensor model.image_encoder"),
        (lambda sam: {"a": sam.state_dict(), "b": tiny_sam(1).state_dict()}, r"several state dicts \(a, b\)"),
    ],
)
def test_what_may_change_the_masks_is_never_left_out(tmp_path, content, message):
    torch.save(content(tiny_sam()), tmp_path / "last.ckpt")
    with pytest.raises(freesam.FreesamError, match=message):
        freesam.load(tmp_path / "last.ckpt", device="cpu")
