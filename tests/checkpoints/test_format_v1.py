"""Every release must open the file that the first one wrote. Never make the two fixtures again.

`PYTHONPATH=.:tests/support python tests/checkpoints/test_format_v1.py` is what made them.
"""

import tempfile
from pathlib import Path

import pytest
import torch
from places import FIXTURES
from safetensors.torch import load_file, save_file
from tiny import tiny_sam

import freesam

MODEL = FIXTURES / "format_v1.safetensors"
EXPECTED = MODEL.with_name("format_v1_expected.safetensors")


@torch.no_grad()
def outputs(sam, image):
    embedding = sam.image_encoder(sam.preprocess(image.to(sam.device).float())[None])
    box = torch.tensor([[8.0, 5.0, 60.0, 50.0]], device=sam.device)
    sparse, dense = sam.prompt_encoder(None, box, None)
    logits, scores = sam.mask_decoder(embedding, sam.prompt_encoder.get_dense_pe(), sparse, dense, True)
    return {"embedding": embedding.cpu(), "logits": logits.cpu(), "scores": scores.cpu()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_version_1_file_gives_its_recorded_outputs(device):
    expected = load_file(EXPECTED)
    for name, got in outputs(freesam.load(MODEL, device=device), expected["image"]).items():
        # Backends round activations differently, so only one machine could match bit for bit.
        assert (got - expected[name]).norm() < 0.02 * expected[name].norm(), name


def test_a_version_1_file_is_read_without_changing_a_bit():
    stored, sam = load_file(MODEL), freesam.load(MODEL, device="cpu")
    held = {**sam.state_dict(), "pixel_mean": sam.pixel_mean, "pixel_std": sam.pixel_std}
    assert held.keys() == stored.keys()
    assert all(torch.equal(held[name], stored[name]) for name in stored)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # A width of 80 needs padding to the rotation's blocks, and a grid of 8 to its windows.
        stock = tiny_sam(img_size=64, patch_size=8, embed_dim=80, num_heads=5, mlp_ratio=2)
        torch.save(stock.state_dict(), Path(folder, "tiny.pth"))
        model = freesam.load(Path(folder, "tiny.pth"), device="cpu")
        freesam.save(model, MODEL)
    pixels = torch.randint(256, (3, 56, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    results = {name: tensor.contiguous() for name, tensor in outputs(model, pixels).items()}
    save_file({"image": pixels, **results}, EXPECTED)
