"""`freesam segment --text`, on a miniature SAM 3 with random weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from job_cases import BOX, counts, save_image
from PIL import Image
from pycocotools import mask as coco
from safetensors.torch import load_file, save_file
from tiny_sam3 import sam3_model, sam3_processor
from tiny_vits import lively
from typer.testing import CliRunner

import freesam
from freesam.cli.main import app


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The detector, and a folder like the released one, which also holds the tracker."""
    folder, model = tmp_path_factory.mktemp("sam3"), lively(sam3_model("Sam3VideoModel")).cpu()
    model.save_pretrained(folder)
    sam3_processor().save_pretrained(folder)
    return model.detector_model, folder


@pytest.fixture(autouse=True)
def image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image("in/a.bmp")


@torch.no_grad()
def transformers_masks(model, phrase, threshold):
    processor = sam3_processor()
    outputs = model(**processor(images=Image.open("in/a.bmp"), text=phrase, return_tensors="pt"))
    [found] = processor.post_process_instance_segmentation(outputs, threshold, target_sizes=[(24, 40)])
    pairs = zip(found["scores"].tolist(), found["masks"].numpy(), strict=True)
    return sorted(((score, mask) for score, mask in pairs if mask.any()), key=lambda pair: -pair[0])


def test_the_masks_are_those_of_transformers_and_each_phrase_is_a_category(saved):
    (model, folder), phrases = saved, ["a cup", "spoon"]
    threshold = float(np.mean([score for score, _ in transformers_masks(model, "a cup", 0)]))
    options = {
        "model": folder,
        "format": "coco",
        "precision": "fp32",
        "device": "cpu",
        "min_score": threshold,
    }
    assert counts(freesam.segment("in", "out", text=phrases, **options)) == (1, 0, 0)
    written = json.loads(Path("out/annotations.json").read_text())
    assert written["categories"] == [{"id": 0, "name": "a cup"}, {"id": 1, "name": "spoon"}]
    wanted = [(i, *one) for i in range(2) for one in transformers_masks(model, phrases[i], threshold)]
    assert 0 < len(wanted) < 12
    for annotation, (category, score, mask) in zip(written["annotations"], wanted, strict=True):
        assert (annotation["category_id"], annotation["score"]) == (category, pytest.approx(score, abs=1e-4))
        assert np.array_equal(coco.decode(annotation["segmentation"]), mask)
    assert counts(freesam.segment("in", "out", text=phrases, **options)) == (0, 1, 0)
    with pytest.raises(freesam.FreesamError, match="text was"):
        freesam.segment("in", "out", text="a cup", **options)


@pytest.mark.parametrize(("format", "file"), [("png", "a/metadata.csv"), ("yolo", "classes.txt")])
def test_the_command_names_the_phrase(saved, format, file):
    words = ["segment", "in", "-o", "out", "--model", str(saved[1]), "--min-score", "0", "--format", format]
    result = CliRunner().invoke(app, [*words, "--text", "a cup"])
    assert result.exit_code == 0 and "6 masks" in result.stdout
    assert "a cup" in Path("out", file).read_text()


def test_refusals(saved, tiny_checkpoint):
    folder = saved[1]
    for name in ("no_tensor", "no_tokenizer", "cut_short"):
        shutil.copytree(folder, name)
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {k: x for k, x in tensors.items() if "text_projection.bias" not in k}, "no_tensor/model.safetensors"
    )
    Path("no_tokenizer/tokenizer.json").unlink()
    Path("cut_short/model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:100_000])
    for cause, options in [
        ("--text needs --model", {"model": None}),
        ("needs SAM 3 in transformers' format", {"model": tiny_checkpoint}),
        ("needs SAM 3 in transformers' format", {"model": "no_tokenizer"}),
        ("missing tensor text_projection.bias", {"model": "no_tensor"}),
        ("transformers cannot load it", {"model": "cut_short"}),
        ("SAM 3 checkpoint.*--text", {"text": None, "box": BOX}),
        ("--text takes a phrase", {"text": " "}),
        ("--text takes a phrase", {"text": []}),
        ("at most 32 tokens", {"text": "cup" * 11}),
        ("--text does not go with --box", {"box": BOX}),
        ("--text does not go with --tile", {"tile": 64}),
        ("--text does not go with --points-per-side", {"points_per_side": 4}),
    ]:
        with pytest.raises(freesam.FreesamError, match=cause):
            freesam.segment("in", "out", **{"model": folder, "text": "a cup"} | options)
        assert not Path("out/a").exists()
