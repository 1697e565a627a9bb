"""`save` and `save_embedding` never write over what they were made from."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import decisive_sam

import freesam


def save_embedding(sam, path):
    predictor = freesam.SamPredictor(sam)
    predictor.set_image(np.zeros((20, 30), np.uint8))
    freesam.save_embedding(predictor, path)


def from_its_state_dict(path):
    torch.save({"model": freesam.load(path, device="cpu").state_dict(), "epoch": 3}, path)
    return freesam.load(path, device="cpu")


def from_a_converted_file(path):
    freesam.save(freesam.load(path, device="cpu"), path.with_name("converted"))
    return freesam.load(path.with_name("converted"), device="cpu")


def before_a_rename(path):
    sam = freesam.load(path.rename(path.with_name("old")), device="cpu")
    path.with_name("old").rename(path)
    return sam


MODELS = {
    "load": lambda path: freesam.load(path, device="cpu"),
    "optimize": lambda path: freesam.optimize(decisive_sam()),
    "state dict": from_its_state_dict,
    "converted": from_a_converted_file,
    "renamed": before_a_rename,
}


@pytest.mark.parametrize("write", [freesam.save, save_embedding])
@pytest.mark.parametrize("model", MODELS)
def test_the_checkpoint_survives(tiny_checkpoint, tmp_path, write, model):
    path = shutil.copy(tiny_checkpoint, tmp_path / "sam.pth")
    sam, before = MODELS[model](path), path.read_bytes()
    (tmp_path / "link").symlink_to(tmp_path)
    for target in (path, tmp_path / "link" / "sam.pth"):
        with pytest.raises(freesam.FreesamError, match=r"the model (came|may have come) from"):
            write(sam, target)
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["photo.png", "photo"])
def test_the_image_survives(tmp_path, name):
    Image.effect_noise((30, 20), 60).save(tmp_path / name, "PNG")
    before = (tmp_path / name).read_bytes()
    with pytest.raises(freesam.FreesamError, match="it is an image"):
        save_embedding(decisive_sam(), tmp_path / name)
    assert (tmp_path / name).read_bytes() == before


@pytest.mark.parametrize("write", [freesam.save, save_embedding])
@pytest.mark.parametrize("content", [b"", b"anything else"])
def test_other_files_and_earlier_results_are_replaced(tmp_path, write, content):
    sam, path = freesam.optimize(decisive_sam()), tmp_path / "best.pth"
    path.write_bytes(content)
    for _ in range(2):
        write(sam, path)
    assert b"freesam.written_by" in path.read_bytes()
