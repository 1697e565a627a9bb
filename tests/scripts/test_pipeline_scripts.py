"""The scripts that set the whole pipeline beside stock's run, and their tables say what happened."""

import argparse
import importlib
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from kernel_cases import DEVICE
from PIL import Image

from freesam.accuracy.annotations import read_annotations
from freesam.models.sam2.sizes import SIZES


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


@pytest.fixture
def coco(tmp_path):
    (tmp_path / "images").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "images/a.png")
    objects = [
        {"image_id": 1, "bbox": [x, 0, 9, 48], "segmentation": {"size": [48, 64], "counts": counts}}
        for x, counts in ((4, [4 * 48, 9 * 48, 51 * 48]), (30, [30 * 48, 9 * 48, 25 * 48]))
    ]
    images = [{"id": 1, "file_name": "a.png", "height": 48, "width": 64}]
    (tmp_path / "instances.json").write_text(json.dumps({"images": images, "annotations": objects}))
    return tmp_path


def test_accuracy_covers_each_prompt_and_restores_tf32(run, coco):
    before = torch.backends.cudnn.allow_tf32
    status, rows = run("accuracy.pipeline", "--coco", coco)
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

    match, cpu = script("accuracy.scoring").best_matches, torch.device("cpu")
    assert match(records(2, 4, 8), records(4), cpu) == ([0.5, 1, 0.5], [1])
    assert match(records(2), [], cpu) == ([0], [])


@pytest.fixture
def miniature(monkeypatch, tmp_path_factory):
    """The checkpoint of a small SAM 2 of Meta's."""
    pytest.importorskip("sam2.build_sam")
    from metas_sam2 import MINIATURE, metas_model

    shape, path = replace(MINIATURE, image_size=64), tmp_path_factory.mktemp("sam2") / "miniature.pt"
    monkeypatch.setitem(SIZES, "miniature", shape)
    torch.save({"model": metas_model(shape).state_dict()}, path)
    return path


def test_sam2s_steps_are_timed(run, miniature):
    status, rows = run("speed.pipeline", "--model", miniature, "--size", "48x32", "--large-size", "96x64")
    assert status == 0 and all(row["speed"] > 0 for row in rows if row["step"] != "large") and len(rows) >= 5


def test_sam2s_encoders_are_timed_with_their_errors(script, miniature):
    routes = ["stock-bf16", "freesam-int8", *["compiled"] * torch.cuda.is_available()]
    results = script("speed.sam2").compare("miniature", routes, 1, DEVICE)
    assert [result.failure for result in results] == [None] * len(routes)
    assert all(result.ms > 0 and 0 < result.error < 0.05 for result in results)


def test_sam2s_accuracy_is_set_beside_bf16s(script, miniature, coco):
    entries = read_annotations(coco / "instances.json", coco / "images")
    options = argparse.Namespace(device=DEVICE, automatic=0, image=None)
    bf16, int8 = script("accuracy.sam2").compare(str(miniature), entries, options)
    assert 0 < int8["fine"] < bf16["fine"] < 0.05 and 0 < int8["coarse"] <= int8["worst"] < 0.05
    assert int8["boxes"] == bf16["boxes"] == 2
