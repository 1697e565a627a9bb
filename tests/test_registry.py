import pytest
import segment_anything
import torch
from tiny import tiny_sam

import freesam
from freesam import FreesamError, sam_model_registry
from freesam.loader import read_float


def write(path, depth):
    """A narrow model with a released one's number of blocks, as pruning leaves it."""
    torch.save({"model": tiny_sam(depth=depth, embed_dim=32).state_dict()}, path)
    return path


def embed(sam):
    with torch.no_grad():
        return sam.image_encoder(torch.randn(1, 3, 128, 128, generator=torch.Generator().manual_seed(0)))


def test_the_keys_are_stocks():
    assert sam_model_registry.keys() == segment_anything.sam_model_registry.keys()


@pytest.mark.parametrize(("name", "depth"), [("vit_b", 12), ("vit_l", 24), ("vit_h", 32), ("default", 32)])
def test_a_checkpoint_gives_int8_on_the_cpu(tmp_path, name, depth):
    sam = sam_model_registry[name](checkpoint=str(write(tmp_path / "sam.pth", depth)))
    assert isinstance(sam, segment_anything.modeling.Sam)
    assert (sam.device.type, sam.image_encoder.precision, sam.training) == ("cpu", "int8", False)
    expected = embed(tiny_sam(depth=depth, embed_dim=32))
    assert (embed(sam) - expected).norm() / expected.norm() < 0.03


@pytest.mark.parametrize(
    ("depth", "message"), [(32, "as vit_b, but it is a ViT-H"), (2, "as vit_b, but .* 2 blocks of width 32")]
)
def test_another_architecture_is_refused_before_loading(tmp_path, monkeypatch, depth, message):
    monkeypatch.setattr("freesam.registry.load", lambda *args, **options: pytest.fail("it was loaded"))
    with pytest.raises(FreesamError, match=message):
        sam_model_registry["vit_b"](write(tmp_path / "sam.pth", depth))


def test_a_converted_file_in_a_folder(tmp_path):
    sam = sam_model_registry["vit_b"](write(tmp_path / "sam.pth", 12))
    (tmp_path / "out").mkdir()
    freesam.save(sam, tmp_path / "out" / "fast.safetensors")
    assert torch.equal(embed(sam_model_registry["vit_b"](tmp_path / "out")), embed(sam))
    with pytest.raises(FreesamError, match="as vit_l, but it is a ViT-B"):
        sam_model_registry["vit_l"](tmp_path / "out")


def test_without_a_checkpoint_float_weights_can_be_loaded(monkeypatch):
    monkeypatch.setitem(segment_anything.sam_model_registry, "vit_b", tiny_sam)
    sam, trained = sam_model_registry["vit_b"](), tiny_sam(seed=1)
    torch.testing.assert_close(embed(sam), embed(tiny_sam()), rtol=0, atol=1e-4)
    sam.load_state_dict(trained.state_dict())
    torch.testing.assert_close(embed(sam), embed(trained), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("suffix", "depth"), [("", 32), ("_vit_h", 32), ("_vit_l", 24), ("_vit_b", 12)])
def test_each_builder_asks_for_its_size(tmp_path, monkeypatch, suffix, depth):
    monkeypatch.setattr("freesam.registry.load", lambda path, device: read_float(path))
    sam = getattr(freesam, f"build_sam{suffix}")(write(tmp_path / "sam.pth", depth))
    assert len(sam.image_encoder.blocks) == depth


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_optimize_turns_the_loaded_float_model_into_int8(tmp_path, monkeypatch, device):
    monkeypatch.setitem(segment_anything.sam_model_registry, "vit_b", tiny_sam)
    sam, trained = sam_model_registry["vit_b"](), tiny_sam(seed=1)
    sam.load_state_dict(trained.state_dict())
    encoder = sam.to(device).image_encoder
    with pytest.raises(FreesamError, match=r"calibration images of \[3, 128, 128\]"):
        freesam.optimize(sam, calibration=torch.zeros(1, 3, 64, 64))
    assert freesam.optimize(sam) is sam and sam.image_encoder is encoder
    assert (encoder.precision, encoder.blocks[0].attn.qkv.weight.dtype) == ("int8", torch.int8)
    assert {tensor.device.type for tensor in sam.state_dict().values()} == {device}
    assert (embed(sam.cpu()) - embed(trained)).norm() / embed(trained).norm() < 0.03
    freesam.save(sam, tmp_path / "fast.safetensors")
    assert torch.equal(embed(freesam.load(tmp_path / "fast.safetensors", device="cpu")), embed(sam))


def test_optimize_leaves_a_hooked_float_model(tiny_checkpoint):
    sam = freesam.load(tiny_checkpoint, device="cpu", precision="fp32")
    sam.image_encoder.blocks[0].register_forward_hook(lambda *args: None)
    with pytest.raises(FreesamError, match="nothing to swap"):
        freesam.optimize(sam)
    assert sam.image_encoder.precision == "fp32"
