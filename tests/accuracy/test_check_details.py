"""What the check adds to its verdict: annotated IoU, the worst images and layers, and the picture."""

import json
import math
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import decisive_sam, tiny_sam
from typer.testing import CliRunner

import freesam
import freesam.accuracy.compare
from freesam.accuracy.annotations import inner_point, read_annotations
from freesam.cli.main import app
from freesam.data import SAMPLE_IMAGE

LOST, GAINED = (255, 60, 40), (0, 225, 255)
LAYERS = ["blocks.0.attn.qkv", "blocks.1.attn.proj", "blocks.0.mlp.lin1", "blocks.1.mlp.lin2"]


@pytest.fixture
def sam(tiny_checkpoint):
    return freesam.load(tiny_checkpoint, device="cpu")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, tiny_checkpoint):
    """`coco.json` with two objects and a crowd in `images/a.png`, and the checkpoint `tiny.pth`."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_checkpoint, "tiny.pth")
    Path("images").mkdir()
    Image.fromarray(freesam.read_image(SAMPLE_IMAGE)).resize((90, 60)).save("images/a.png")
    objects = []
    for x, y, width, height, crowd in [(5, 10, 31, 45, 0), (50, 2, 35, 21, 0), (0, 0, 9, 9, 1)]:
        rest = 5400 - (x + width - 1) * 60 - y - height
        counts = [x * 60 + y, *[height, 60 - height] * (width - 1), height, rest]
        mask = {"size": [60, 90], "counts": counts}
        objects.append({"image_id": 1, "bbox": [x, y, width, height], "segmentation": mask, "iscrowd": crowd})
    images = [{"id": 1, "file_name": "a.png", "height": 60, "width": 90}]
    Path("coco.json").write_text(json.dumps({"images": images, "annotations": objects}))


def run(line):
    line = f"check --model tiny.pth --device cpu {line}"
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def iou(a, b):
    return (a & b).sum() / (a | b).sum()


def count(picture, colour):
    return (np.asarray(picture) == colour).all(2).sum()


def test_annotated_figures_are_those_of_the_predictor(sam):
    reference = decisive_sam(seed=1)
    (image,) = read_annotations(Path("coco.json"), Path("images"))
    truth, masks = np.array([image.mask(index) for index in range(len(image.boxes))]), {}
    for name, model in {"model": sam, "reference": reference}.items():
        predictor = freesam.SamPredictor(model)
        predictor.set_image(image.path)
        masks[f"{name}_boxes"] = [predictor.predict(box=b, multimask_output=False)[0][0] for b in image.boxes]
        results = [predictor.predict([point], [1]) for point in map(inner_point, truth)]
        masks[f"{name}_points"] = [three[scores.argmax()] for three, scores, _ in results]

    report = freesam.check(sam, "images", annotations="coco.json", reference=reference)
    assert (report.images, report.masks) == (1, 2)
    wanted = {name: np.mean(list(map(iou, found, truth))) for name, found in masks.items()}
    assert len(set(wanted.values())) == 4
    assert report.to_dict()["annotated_iou"] == pytest.approx(wanted, abs=1e-6)
    assert report.worst_iou == pytest.approx(min(map(iou, masks["model_boxes"], masks["reference_boxes"])))
    assert f"{wanted['model_points']:.4f}  from points" in str(report)


def test_two_empty_masks_agree():
    blind = tiny_sam()
    blind.mask_threshold = math.inf
    report = freesam.check(blind, "images", annotations="coco.json", reference=blind)
    assert (report.worst_iou, report.annotated_iou.model_boxes) == (1, 0)


@pytest.mark.parametrize("images", [None, "images/a.png", ["images", "images"]])
def test_annotations_need_one_folder(sam, images):
    with pytest.raises(freesam.FreesamError, match="one folder"):
        freesam.check(sam, images, annotations="coco.json")


def test_the_worst_images_come_first(sam):
    images = [np.full((40, 40, 3), level, np.uint8) for level in range(0, 250, 50)] + ["images/a.png"]
    alone = [freesam.check(sam, [image]).embedding_error for image in images]
    names = [*(f"image {index}" for index in range(5)), str(Path("images/a.png"))]
    report = freesam.check(sam, images)
    listed = [(score.embedding_error, score.name) for score in report.worst_images]
    assert listed == sorted(zip(alone, names, strict=True), reverse=True)[:5]
    assert f"worst images     {listed[0][0]:.4f}  {listed[0][1]}" in str(report)


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_damaged_layer_comes_out_on_top_and_alone(sam, name, stock):
    weight = sam.image_encoder.get_submodule(name).weight
    weight.copy_(weight // 32 * 32)
    first, second, *_ = freesam.check(sam, reference=decisive_sam() if stock else None).worst_layers
    assert first.name == name
    assert first.error > 0.05 > 0.02 > second.error > 0


@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_error_leaves_out_what_is_fused_into_it(name):
    scaled = decisive_sam()
    for parameter in scaled.image_encoder.get_submodule(name).parameters():
        parameter.data *= 1.25
    first, second, *_ = freesam.check(scaled, reference="tiny.pth").worst_layers
    assert (first.name, first.error) == (name, pytest.approx(0.25, rel=1e-4))
    assert second.error < 1e-5


def test_nan_is_the_worst_layer_and_stays_out_of_json():
    broken = decisive_sam()
    broken.image_encoder.blocks[1].attn.proj.weight.data.fill_(math.nan)
    report = freesam.check(broken, "images", annotations="coco.json", reference=decisive_sam())
    plain = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert plain["worst_layers"][0] == {"name": "blocks.1.attn.proj", "error": None}
    assert (plain["annotated_iou"]["model_boxes"], plain["worst_iou"]) == (None, None)
    assert count(report.picture(), LOST) > 0


def test_layers_of_another_shape_are_not_compared():
    assert freesam.check(tiny_sam(), reference=tiny_sam(embed_dim=64)).worst_layers == ()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_measuring_layers_leaves_no_hook_and_gives_no_warning(device):
    sam = freesam.load("tiny.pth", device=device)
    reference = freesam.load("tiny.pth", device=device, precision="fp16" if device == "cuda" else "fp32")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = freesam.check(sam, "images", annotations="coco.json", reference=reference)
        reference.image_encoder(torch.zeros(1, 3, 128, 128, device=device))
    assert not [warning for warning in caught if "hook" in str(warning.message)]
    assert not any(module._forward_pre_hooks for module in reference.modules())
    assert 0 < report.worst_layers[0].error < 0.02


@pytest.mark.parametrize(
    ("threshold", "shown", "absent"), [(math.inf, LOST, GAINED), (-math.inf, GAINED, LOST)]
)
def test_the_picture_tells_lost_pixels_from_gained(threshold, shown, absent):
    changed = decisive_sam()
    changed.mask_threshold = threshold
    picture = freesam.check(changed, reference=decisive_sam()).picture()
    assert count(picture, shown) > 1000
    assert count(picture, absent) == 0


def test_a_check_without_masks_still_has_a_picture():
    picture = freesam.check(tiny_sam(), reference=tiny_sam()).picture()
    assert picture.height < 100 < count(picture, (0, 0, 0))


def test_the_command_takes_annotations_a_reference_and_a_picture():
    torch.save(decisive_sam(seed=1).state_dict(), "other.pth")
    result = run("images --annotations coco.json --reference other.pth --picture worst.png --json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["masks"], result.stderr.count("freesam: ")) == (1, 2, 1)
    assert "converting tiny.pth" in result.stderr
    assert report["embedding_error"] > 0.5
    assert report["annotated_iou"]["model_boxes"] != report["annotated_iou"]["reference_boxes"]
    with Image.open("worst.png") as picture:
        assert count(picture, LOST) > 0


@pytest.mark.parametrize("name", ["worst.png", "worst.jpg"])
def test_a_picture_replaces_only_an_unedited_picture_from_check(name):
    Path(name).touch()
    assert [run(f"images --picture {name}").exit_code for _ in range(2)] == [0, 0]
    Image.fromarray(freesam.read_image(name)).save(name)
    edited, result = Path(name).read_bytes(), run(f"images --picture {name}")
    assert result.exit_code == 2 and "a file of yours" in result.stderr and Path(name).read_bytes() == edited


def test_a_model_without_float_weights_asks_for_the_reference(monkeypatch):
    monkeypatch.setattr(freesam.accuracy.compare, "checkpoint_of", lambda sam: None)
    result = run("")
    assert result.exit_code == 1 and "--reference SOURCE" in result.stderr
    assert run("--reference tiny.pth").exit_code == 0


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("--annotations coco.json", 2, "needs one FOLDER"),
        ("images --annotations absent.json", 1, "cannot read absent.json"),
        ("images --annotations tiny.pth", 1, "not valid JSON"),
        (". --annotations coco.json", 1, "a.png is missing"),
        ("--reference vit_x", 2, "unknown model"),
        ("--picture worst.txt", 2, "must end in"),
        ("--picture absent/worst.png", 2, "can be written to"),
        ("images --picture images/a.png", 2, "would overwrite"),
    ],
)
def test_bad_options_get_one_line(line, status, message):
    result = run(line)
    (error,) = result.stderr.splitlines()
    assert result.exit_code == status and message in error


def test_an_image_of_another_size_than_annotated_is_refused():
    Image.new("RGB", (60, 90)).save("images/a.png")
    result = run("images --annotations coco.json")
    assert result.exit_code == 1 and "is 60 x 90, but annotated as 90 x 60" in result.stderr


def test_a_reference_from_the_checkpoint_takes_the_models_channel_order():
    sam = freesam.load("tiny.pth", device="cpu")
    sam.image_format = "BGR"
    assert freesam.check(sam).embedding_error < 0.025
