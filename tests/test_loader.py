import pytest
import segment_anything
import torch
from tiny import decisive_sam, tiny_sam

import freesam
from freesam.loader import checkpoint_of, pick_device
from freesam.models.sam.convert import convert_sam


@pytest.mark.parametrize(
    ("precision", "limit"), [("int8", 0.02), ("fp16", 0.003), ("bf16", 0.02), ("fp32", 1e-5)]
)
def test_load_gives_a_sam_that_follows_the_checkpoint(tiny_checkpoint, precision, limit):
    sam = freesam.load(tiny_checkpoint, device="cpu", precision=precision)
    assert isinstance(sam, segment_anything.modeling.Sam)
    assert not sam.training
    assert sam.image_encoder.precision == precision
    x = torch.randn(1, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        got, wanted = sam.image_encoder(x), decisive_sam().image_encoder(x)
    assert got.dtype == torch.float32
    assert (got - wanted).norm() / wanted.norm() < limit


def test_the_checkpoint_is_remembered_by_its_absolute_path(tiny_checkpoint, monkeypatch):
    monkeypatch.chdir(tiny_checkpoint.parent)
    assert checkpoint_of(freesam.load(tiny_checkpoint.name, device="cpu")) == tiny_checkpoint
    assert checkpoint_of(decisive_sam()) is None


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_a_loaded_model_no_longer_depends_on_its_file(tmp_path, precision):
    path = tmp_path / "sam.pth"
    torch.save(decisive_sam().state_dict(), path)
    sam = freesam.load(path, device="cpu", precision=precision)
    before = {name: tensor.clone() for name, tensor in sam.state_dict().items()}
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert all(torch.equal(tensor, before[name]) for name, tensor in sam.state_dict().items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "unknown precision 'int4': use int8"),
        ({"device": "gpu"}, "unknown device 'gpu'"),
        ({"device": "meta"}, "unknown device 'meta'"),
        ({"device": "cuda:99"}, "cuda:99 is not available"),
    ],
)
def test_bad_settings_are_refused_before_the_model_is_looked_for(options, message):
    with pytest.raises(freesam.FreesamError, match=message):
        freesam.load("absent.pth", **options)


@pytest.mark.parametrize(("cuda", "mps", "wanted"), [(1, True, "cuda"), (0, True, "mps"), (0, False, "cpu")])
def test_the_default_device_is_the_best_present(monkeypatch, cuda, mps, wanted):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert pick_device(None).type == wanted


def test_a_converted_file_loads_under_another_default_dtype(tmp_path):
    sam = convert_sam(tiny_sam(), precision="int8", device=torch.device("cpu"))
    freesam.save(sam, tmp_path / "tiny.safetensors")
    torch.set_default_dtype(torch.float16)
    try:
        loaded = freesam.load(tmp_path / "tiny.safetensors", device="cpu")
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(loaded.state_dict(), sam.state_dict(), atol=0, rtol=0)
