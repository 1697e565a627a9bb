"""`freesam.segment` and `freesam.embed`."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import decisive_sam
from typer.testing import CliRunner

import freesam
from freesam.cli.main import app
from freesam.jobs.ledger import Ledger
from freesam.jobs.runner import describe
from freesam.jobs.work import Item, Settings
from freesam.masks.records import Prompt

BOX = (4, 4, 50, 30)
IMAGES = {
    name: np.random.default_rng(seed).integers(0, 256, (5, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    for seed, name in enumerate(["a.png", "cats/b.png"])
}


@pytest.fixture(scope="module")
def sam(tiny_checkpoint):
    return freesam.load(tiny_checkpoint)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/cats").mkdir(parents=True)
    for name, pixels in IMAGES.items():
        Image.fromarray(pixels).save(Path("in", name))
    Path("boxes.csv").write_text("image,x0,y0,x1,y1\na.png,4,4,50,30\ncats/b.png,9,9,40,38\n")


def results(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file() and ".freesam" not in file.parts)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def counts(report):
    return report.done, report.skipped, report.failed


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("--box 4,4,50,30 --point 9,9 --point 3,3,0", {"box": BOX, "point": [(9, 9), (3, 3, 0)]}),
        (
            "--box 4,4,50,30 --box 1,1,9,9 --format yolo",
            {"box": np.array([BOX, (1, 1, 9, 9)]), "format": "yolo"},
        ),
        (
            "--prompts boxes.csv --format coco --tile 48",
            {"prompts": "boxes.csv", "format": "coco", "tile": 48},
        ),
        (
            "--points-per-side 2 --pred-iou-thresh 0 --bands 3,2,1 --page 1",
            {"pred_iou_thresh": 0, "points_per_side": np.int64(2), "bands": [3, 2, 1], "page": 1},
        ),
    ],
)
def test_python_and_the_command_line_run_the_same_job(line, options, tiny_checkpoint):
    words = ["segment", "in", "-o", "theirs", "--model", str(tiny_checkpoint), *line.split()]
    assert CliRunner().invoke(app, words).exit_code == 0
    assert counts(freesam.segment("in", "ours", model=tiny_checkpoint, **options)) == (2, 0, 0)
    assert results("ours") == results("theirs") != {}
    assert counts(freesam.segment(["in"], Path("theirs"), model=tiny_checkpoint, **options)) == (0, 2, 0)


@pytest.mark.parametrize("format", ["png", "coco", "yolo", "labels"])
def test_arrays_and_a_loaded_model_give_what_files_and_a_source_do(format, sam, tiny_checkpoint):
    freesam.segment("in", "files", model=tiny_checkpoint, prompts="boxes.csv", format=format)
    images = IMAGES | {"a.png": Image.fromarray(IMAGES["a.png"])}
    with torch.autocast(sam.device.type), torch.inference_mode():
        report = freesam.segment(images, "arrays", model=sam, prompts="boxes.csv", format=format)
    assert results("arrays") == results("files") != {}
    assert report.files == [Path("arrays/annotations.json")] * (format == "coco")


def test_embeddings_load_into_a_predictor(sam):
    assert counts(freesam.embed({"scan.2024": IMAGES["a.png"]}, "out", model=sam)) == (1, 0, 0)
    stored, fresh = freesam.SamPredictor(sam), freesam.SamPredictor(sam)
    freesam.load_embedding(stored, "out/scan.2024.safetensors")
    fresh.set_image(IMAGES["a.png"])
    assert torch.equal(stored.features, fresh.features)


def test_only_an_array_that_changed_is_done_again(sam):
    def run(images):
        return counts(freesam.segment(images, "out", model=sam, box=BOX, format="labels"))

    assert run(IMAGES) == (2, 0, 0)
    assert run(IMAGES | {"a.png": IMAGES["a.png"][::-1]}) == (1, 1, 0)


def test_an_array_does_not_replace_the_results_of_a_file(sam):
    freesam.segment("in", "out", model=sam, box=BOX, format="yolo")
    before = results("out")
    report = freesam.segment({"a": IMAGES["cats/b.png"]}, "out", model=sam, box=BOX, format="yolo")
    assert counts(report) == (0, 0, 1) and "is a result of" in report.errors[0] and results("out") == before


def test_a_mapping_may_reuse_one_buffer(sam):
    class Camera(Mapping):
        buffer, __iter__, __len__ = np.empty((40, 64, 3), np.uint8), IMAGES.__iter__, IMAGES.__len__

        def __getitem__(self, name):
            self.buffer[:] = IMAGES[name]
            return self.buffer

    for folder, images in (("camera", Camera()), ("plain", IMAGES)):
        freesam.segment(images, folder, model=sam, box=BOX)
    assert results("camera") == results("plain")


def test_a_model_that_was_trained_since_does_not_resume_the_job():
    sam = decisive_sam()
    assert counts(freesam.segment("in", "out", model=sam, box=BOX)) == (2, 0, 0)
    assert counts(freesam.segment("in", "out", model=decisive_sam(), box=BOX)) == (0, 2, 0)
    sam.mask_decoder.iou_token.weight.data += 1
    with pytest.raises(freesam.FreesamError, match="model was"):
        freesam.segment("in", "out", model=sam, box=BOX)


@pytest.mark.parametrize(
    ("name", "value"),
    [("pixel_mean", 1), ("pixel_std", 1), ("mask_threshold", 0.5), ("image_format", "BGR")],
)
def test_a_model_with_another_setting_does_not_resume_the_job(name, value):
    sam = decisive_sam()
    freesam.segment("in", "out", model=sam, box=BOX)
    setattr(sam, name, value if name == "image_format" else getattr(sam, name) + value)
    with pytest.raises(freesam.FreesamError, match="model was"):
        freesam.segment("in", "out", model=sam, box=BOX)


def test_a_bad_image_is_counted_and_logged_and_the_job_goes_on(sam, caplog):
    images, seen = {"deep": np.zeros((9, 9), np.uint16), **IMAGES}, []
    report = freesam.segment(images, "out", model=sam, box=BOX, progress=lambda one, _: seen.append(one))
    assert (report.total, *counts(report)) == (3, 2, 0, 1)
    assert caplog.record_tuples == [("freesam.jobs", logging.ERROR, *report.errors)]
    assert report.errors[0].startswith("deep: ") and "uint16" in report.errors[0]
    assert [(one.status, one.summary, one.place) for one in seen] == [
        ("failed", None, None),
        ("done", "1 mask", Path("out/a")),
        ("done", "1 mask", Path("out/cats/b")),
    ]


def test_a_job_that_its_callback_stopped_resumes(sam):
    def stop(result, report):
        raise KeyboardInterrupt

    options = {"model": sam, "prompts": "boxes.csv", "format": "coco"}
    with pytest.raises(KeyboardInterrupt):
        freesam.segment("in", "out", progress=stop, **options)
    report = freesam.segment("in", "out", **options)
    assert report.skipped >= 1 and len(json.loads(report.files[0].read_text())["annotations"]) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"images": []}, "name an image"),
        ({"images": IMAGES["a.png"]}, "needs a name"),
        ({"images": list(IMAGES.values())}, "must be a path, not ndarray"),
        ({"images": {"../a": IMAGES["a.png"]}}, "relative path"),
        ({"images": {0: IMAGES["a.png"]}}, "relative path"),
        ({"images": IMAGES, "page": 2}, "for image files"),
        ({"output": None}, "output must be a path"),
        ({"model": torch.nn.Identity()}, "not Identity"),
        ({"precision": "fp16"}, "keeps its precision"),
        ({"workers": 2}, "give its name or path"),
        ({"box": []}, "is empty"),
        ({"box": (9, 9, 4, 4)}, "X0 < X1"),
        ({"box": "1234"}, "--box takes"),
        ({"point": [(1, 2, 3)]}, "--point takes"),
        ({"prompts": [BOX]}, "prompts must be a path"),
        ({"box": BOX, "points_per_side": 2}, "with no prompt"),
        ({"boxes": [BOX]}, "unknown option 'boxes'"),
        ({"points_per_side": 2.5}, "whole number"),
        ({"points_per_side": 100_000, "images": "absent"}, "points_per_side must be at most 4096"),
        ({"points_per_batch": 0, "images": "absent"}, "points_per_batch must be"),
        ({"prompts_format": "yolo"}, "needs --prompts"),
        ({"prompts": "boxes.csv", "prompts_format": "excel"}, "unknown --prompts-format 'excel': use coco"),
        ({"stretch": "9,1"}, "the lower one first"),
        ({"images": IMAGES, "stretch": "minmax"}, "for image files"),
        ({"page": 0}, "from 1"),
        ({"tile": 8}, "from 32"),
        ({"bands": (1, 2)}, "one or three"),
    ],
)
def test_a_wrong_option_is_named_and_nothing_is_written(options, cause, sam):
    with pytest.raises(freesam.FreesamError, match=cause):
        freesam.segment(**{"images": "in", "output": "out", "model": sam} | options)
    assert not Path("out").exists()


def test_a_folder_of_less_common_formats_is_done_whole(sam):
    Path("rare").mkdir()
    formats = {"a.jpg": "JPEG", "b.jfif": "JPEG", "c.mpo": "MPO", "d.jp2": "JPEG2000", "e.ppm": "PPM"}
    for name, format in formats.items():
        Image.fromarray(IMAGES["a.png"]).save(Path("rare", name), format)
    assert counts(freesam.segment("rare", "out", model=sam, box=BOX, format="yolo")) == (5, 0, 0)


def test_a_stretch_is_one_of_the_jobs_settings(sam):
    freesam.embed("in", "out", model=sam, stretch=(0, 255))
    assert counts(freesam.embed("in", "out", model=sam, stretch="0.0,255")) == (0, 2, 0)
    with pytest.raises(freesam.FreesamError, match='stretch was "0,255"'):
        freesam.embed("in", "out", model=sam)


def test_new_fields_leave_a_version_1_stamp_as_it_is():
    @dataclass(frozen=True)
    class LaterPrompt(Prompt):
        angle: float = 0.0

    @dataclass(frozen=True)
    class LaterSettings(Settings):
        simplify: float = 0.0

    def stamp(settings, prompt):
        ledger = Ledger(
            Path("out"), describe(settings("yolo"), [], None, None), replace_existing=False, overwrite=False
        )
        return ledger._stamp(Item(Path("in/a.png"), "a", "a.png", 1, (prompt(BOX),)), [1, 2, 3, 4])

    assert stamp(LaterSettings, LaterPrompt) == stamp(Settings, Prompt) is not None
