import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from places import ROOT
from safetensors.torch import save_file
from tiny_vits import timm_vit

import freesam
from freesam.data import SAMPLE_IMAGE

DEMOS = ROOT / "demos"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a script as `python` would, in an empty folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(DEMOS / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("box", [None, [10, 20, 300, 200]])
def test_boxes_to_masks(run, tiny_checkpoint, box):
    printed = run("boxes_to_masks.py", "--model", tiny_checkpoint, *(["--box", *box] if box else []))
    boxes = [box] if box else runpy.run_path(str(DEMOS / "boxes_to_masks.py"))["SAMPLE_BOXES"]
    predictor = freesam.SamPredictor(freesam.load(tiny_checkpoint))
    predictor.set_image(SAMPLE_IMAGE)
    assert len(printed.splitlines()) == len(list(Path("out/boxes").iterdir())) == len(boxes)
    for index, one in enumerate(boxes):
        wanted = predictor.predict(box=one, multimask_output=False)[0][0]
        assert wanted.any() and np.array_equal(Image.open(f"out/boxes/{index}.png"), wanted)


def test_automatic_masks(run, tiny_checkpoint):
    printed = run("automatic_masks.py", "--model", tiny_checkpoint, "--points-per-side", 2)
    image = freesam.read_image(SAMPLE_IMAGE)
    records = freesam.SamAutomaticMaskGenerator(freesam.load(tiny_checkpoint), 2).generate(image)
    assert records and printed.endswith(f": {len(records)} masks\n")
    changed = (np.asarray(Image.open("out/automatic.png")) != image).any(axis=2)
    covered = np.any([record["segmentation"] for record in records], axis=0)
    assert not changed[~covered].any() and changed[covered].mean() > 0.99


def test_fine_tune(run, tiny_checkpoint):
    printed = run("fine_tune.py", "--model", tiny_checkpoint, "--steps", 4)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    before, after = map(float, re.findall(r"IoU .*: (\S+)", printed))
    assert len(losses) == 4 and losses[-1] < losses[0] and after > before
    first, tuned = (freesam.load(path).state_dict() for path in (tiny_checkpoint, "out/tuned.safetensors"))
    changed = {name.split(".")[0] for name in first if not torch.equal(first[name], tuned[name])}
    assert changed == {"mask_decoder"}


def test_timm_vit(run, tmp_path):
    save_file(timm_vit().state_dict(), tmp_path / "model.safetensors")
    config = {
        "architecture": "vit_tiny_patch16_224",
        "num_classes": 40,
        "model_args": {"img_size": 32, "patch_size": 8, "embed_dim": 128, "depth": 2, "num_heads": 2},
        "pretrained_cfg": {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.5] * 3},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    printed = run("timm_vit.py", "--model", f"local-dir:{tmp_path}")
    assert "swapped 2 modules for int8" in printed
    before, after = re.findall(r"class (\d+)", printed)
    assert before == after and float(printed.split()[-1]) > 0.999
