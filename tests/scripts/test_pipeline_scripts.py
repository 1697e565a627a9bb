"""The scripts that set the whole pipeline beside stock's run, and their tables say what happened."""

import importlib
import json

import numpy as np
import pytest
import torch
from PIL import Image


@pytest.fixture
def script():
    return lambda name: importlib.import_module(f"models.{name}")


@pytest.fixture
def run(script, monkeypatch, tiny_checkpoint, tmp_path):
    def run(name, *arguments):
        common = ["--model", tiny_checkpoint, "--points-per-side", 2, "--json", tmp_path / "out.json"]
        monkeypatch.setattr("sys.argv", list(map(str, [name, *common, *arguments])))
        return script(name).main(), json.loads((tmp_path / "out.json").read_text())["results"]

    return run


def test_every_step_is_timed(run, script):
    steps = list(script("speed.pipeline").STEPS)
    status, rows = run(
        "speed.pipeline", "--size", "48x32", "--large-size", "96x64", "--rounds", 1, "--steps", *steps
    )
    assert status == 0 and [row["step"] for row in rows] == steps
    automatic, large, *others = rows
    assert min(automatic["stock_masks"], automatic["freesam_masks"], large["freesam_masks"]) > 0
    assert (large["freesam_mib"] is not None) == torch.cuda.is_available()
    assert all(row["speed"] == row["stock_ms"] / row["freesam_ms"] for row in [automatic, *others])


def test_a_failing_step_keeps_the_others(run, capsys):
    status, (large, set_image) = run(
        "speed.pipeline", "--large-size", "3000x1", "--steps", "large", "set_image"
    )
    assert status == 1 and "too narrow" in large["failure"] and "speed" in set_image
    assert "| large | FAILED: FreesamError" in capsys.readouterr().out


def test_accuracy_covers_each_prompt_and_restores_tf32(run, tmp_path):
    (tmp_path / "images").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "images/a.png")
    objects = [
        {"image_id": 1, "bbox": [x, 0, 9, 48], "segmentation": {"size": [48, 64], "counts": counts}}
        for x, counts in ((4, [4 * 48, 9 * 48, 51 * 48]), (30, [30 * 48, 9 * 48, 25 * 48]))
    ]
    images = [{"id": 1, "file_name": "a.png", "height": 48, "width": 64}]
    (tmp_path / "instances.json").write_text(json.dumps({"images": images, "annotations": objects}))
    before = torch.backends.cudnn.allow_tf32
    status, rows = run("accuracy.pipeline", "--coco", tmp_path)
    assert status == 0 and torch.backends.cudnn.allow_tf32 == before
    decoder = {row["kind"]: row for row in rows if row["comparison"] == "decoder"}
    assert {kind: row["masks"] for kind, row in decoder.items()} == {
        "box": 2,
        "point": 6,
        "points": 2,
        "mask": 2,
    }
    assert all(row["mean"] > 0.99 for row in decoder.values())
    assert len(rows) == 12 and all(row["masks"] for row in rows)


def test_automatic_masks_are_matched_both_ways(script):
    def records(*widths):
        return [{"segmentation": np.arange(8)[None] < width} for width in widths]

    match, cpu = script("accuracy.pipeline").best_matches, torch.device("cpu")
    assert match(records(2, 4, 8), records(4), cpu) == ([0.5, 1, 0.5], [1])
    assert match(records(2), [], cpu) == ([0], [])
