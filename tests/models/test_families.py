"""Every family against the model interface, and the toy one through everything that is built on it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_family
from PIL import Image
from pycocotools import mask as coco
from safetensors import safe_open
from serving import client_of
from tiny import decisive_sam
from tiny_sam2 import TINY, decisive_sam2
from typer.testing import CliRunner

import freesam
from freesam.cli.main import app
from freesam.kernels.backend import REFERENCE
from freesam.models import family
from freesam.models.decoder.prompts import Prompts
from freesam.models.sam2.sizes import SIZES

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

FLOAT_MODELS = {"sam": decisive_sam, "sam2": decisive_sam2, "toy": toy_family.Toy}
CANDIDATES = {"sam": 3, "sam2": 3, "toy": 2}
BOXES = [(16, 12, 96, 60), (168, 30, 272, 84)]
SCENE = np.full((96, 384, 3), 20, np.uint8)
for (x0, y0, x1, y1), colour in zip(BOXES, [(230, 40, 40), (40, 60, 240)], strict=True):
    SCENE[y0:y1, x0:x1] = colour
SHAPES = [(SCENE[box[1], box[0]] == SCENE).all(2) for box in BOXES]
BACKGROUND = ~(SHAPES[0] | SHAPES[1])


@pytest.fixture(autouse=True)
def registered(monkeypatch, tmp_path):
    monkeypatch.setitem(family.REGISTRY, "toy", toy_family.ROW)
    monkeypatch.setitem(SIZES, "for tests", TINY)
    monkeypatch.chdir(tmp_path)
    for name, build in FLOAT_MODELS.items():
        torch.save(build().state_dict(), f"{name}.pth")


@pytest.fixture(params=FLOAT_MODELS)
def name(request):
    return request.param


def clicks(embedding, *points):
    placed = torch.from_numpy(embedding.frame.to_input(np.array(points)))[:, None]
    return Prompts(placed, torch.ones(len(points), 1))


def test_every_family_is_tested():
    assert family.REGISTRY.keys() == FLOAT_MODELS.keys()


def test_results_have_the_interfaces_shapes(name):
    segmenter = family.segmenter_of(freesam.load(f"{name}.pth"))
    embeddings = segmenter.embed([SCENE, SCENE[:50, :20]])
    assert [one.frame.size for one in embeddings] == [(96, 384), (50, 20)]
    assert all(len(level) == 1 for one in embeddings for level in one.levels)
    prompts = [clicks(embeddings[0], (9, 9), (30, 30)), clicks(embeddings[1], (5, 5))]
    for multimask, masks in ((True, CANDIDATES[name]), (False, 1)):
        results = segmenter.decode(embeddings, prompts, multimask)
        assert [one.scores.shape for one in results] == [(2, masks), (1, masks)]
        assert all(one.logits.shape[:-2] == one.scores.shape for one in results)


def test_a_result_depends_on_nothing_else_in_the_batch_and_is_never_overwritten(name):
    segmenter = family.segmenter_of(freesam.load(f"{name}.pth"))
    (alone,) = segmenter.embed([SCENE])
    (first,) = segmenter.decode([alone], [clicks(alone, (30, 30))], True)
    kept = [tensor.clone() for tensor in (*alone.levels, first.logits)]
    other, among = segmenter.embed([SCENE[::-1], SCENE])
    _, second = segmenter.decode(
        [other, among], [clicks(other, (1, 1)), clicks(among, (9, 9), (30, 30))], True
    )
    for tensors in ((*alone.levels, first.logits), (*among.levels, second.logits[1:])):
        assert all(map(torch.equal, tensors, kept))


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_saved_model_is_read_back_exactly(name, precision):
    model = freesam.load(f"{name}.pth", precision=precision)
    freesam.save(model, "saved.safetensors")
    one, other = (
        family.segmenter_of(x).embed([SCENE])[0] for x in (model, freesam.load("saved.safetensors"))
    )
    assert all(map(torch.equal, one.levels, other.levels))


def test_the_predictor_gives_the_segmenters_masks(name):
    model = freesam.load(f"{name}.pth")
    predictor, segmenter = freesam.SamPredictor(model), family.segmenter_of(model)
    predictor.set_image(SCENE[..., ::-1], "BGR")
    (embedding,) = segmenter.embed([SCENE])
    ((logits, scores, threshold),) = segmenter.decode([embedding], [clicks(embedding, (30, 30))], True)
    full = REFERENCE.enlarge(logits[0], embedding.frame, None).cpu().numpy()
    masks, *rest = predictor.predict([[30, 30]], [1])
    assert all(map(np.array_equal, rest, (scores[0].cpu(), logits[0].cpu())))
    assert masks.dtype == bool and (masks != (full > threshold)).mean() < 1e-4
    got = predictor.predict([[30, 30]], [1], return_logits=True)[0]
    np.testing.assert_allclose(got, full, atol=1e-4 * abs(full).max())

    boxes = predictor.transform.apply_boxes_torch(torch.tensor(BOXES), SCENE.shape[:2])
    masks = predictor.predict_torch(None, None, boxes, multimask_output=False)[0]
    assert masks.shape == (2, 1, 96, 384) and masks.device == predictor.device
    assert (masks.cpu().numpy() != predictor.predict(box=BOXES, multimask_output=False)[0]).mean() < 1e-4


def test_an_image_that_the_caller_resized(name):
    predictor = freesam.SamPredictor(freesam.load(f"{name}.pth"))
    resized = predictor.transform.apply_image(SCENE)
    predictor.set_image(resized)
    wanted = predictor.features
    predictor.set_torch_image(
        torch.tensor(resized, device=predictor.device).permute(2, 0, 1)[None], (96, 384)
    )
    assert torch.equal(predictor.features, wanted)
    assert predictor.predict([[30, 30]], [1])[0].shape == (CANDIDATES[name], 96, 384)


def test_a_saved_embedding_gives_the_same_masks(name):
    first, second = (freesam.SamPredictor(freesam.load(f"{name}.pth", precision=x)) for x in ("int8", "fp32"))
    first.set_image(SCENE)
    freesam.save_embedding(first, "scene.safetensors")
    freesam.load_embedding(second, "scene.safetensors")
    assert all(map(np.array_equal, first.predict([[30, 30]], [1]), second.predict([[30, 30]], [1])))
    with safe_open("scene.safetensors", "np") as file:
        assert file.metadata()["freesam.embedding_version"] == ("1" if name == "sam" else "2")


def test_a_job_stores_what_the_predictor_would(name):
    report = freesam.embed({"scene": SCENE}, "out", model=f"{name}.pth")
    assert (report.done, report.errors) == (1, [])
    predictor = freesam.SamPredictor(freesam.load(f"{name}.pth"))
    predictor.set_image(SCENE)
    freesam.save_embedding(predictor, "scene.safetensors")
    assert Path("out/scene.safetensors").read_bytes() == Path("scene.safetensors").read_bytes()


@pytest.mark.parametrize("tile", [None, 128])
def test_a_job_segments_from_prompts(name, tile):
    options = {"box": BOXES[0], "point": (220, 50), "format": "coco", "tile": tile}
    report = freesam.segment({"scene": SCENE}, "out", model=f"{name}.pth", **options)
    assert (report.done, report.errors) == (1, [])
    assert [mask.shape for mask in written()] == [(96, 384)] * 2


def test_a_model_is_converted_checked_and_served(name):
    assert "checking" in CliRunner().invoke(app, f"convert {name}.pth -o int8.safetensors".split()).stderr
    model = freesam.load("int8.safetensors")
    report = freesam.check(model, SCENE)
    assert 0 < report.embedding_error < 0.08 and report.model.precision == "int8"
    client = client_of(model)
    key = client.post("/sample").json()["key"]
    assert client.post(f"/pictures/{key}/mask", json={"points": [[30, 30, 1]]}).status_code == 200
    anything = {"pred_iou_thresh": 0, "stability_score_thresh": 0}
    records = freesam.SamAutomaticMaskGenerator(model, points_per_side=2, **anything).generate(SCENE)
    assert {record["segmentation"].shape for record in records} == {(96, 384)}


def written(folder="out"):
    with open(f"{folder}/annotations.json") as file:
        return [coco.decode(one["segmentation"]).astype(bool) for one in json.load(file)["annotations"]]


def assert_are(masks, wanted, iou=1.0):
    assert len(masks) == len(wanted)
    assert all(max((a & b).sum() / (a | b).sum() for a in masks) >= iou for b in wanted)


@pytest.mark.parametrize("tile", [None, 128])
def test_the_toy_segments_from_prompts(tile):
    options = {"box": BOXES[0], "point": (220, 50), "format": "coco", "tile": tile}
    report = freesam.segment({"scene": SCENE}, "out", model="toy.pth", **options)
    assert (report.done, report.errors) == (1, [])
    assert_are(written(), SHAPES, 0.97 if tile else 1.0)


def test_the_toy_finds_every_object():
    records = freesam.SamAutomaticMaskGenerator(freesam.load("toy.pth"), points_per_side=8).generate(SCENE)
    assert_are([record["segmentation"] for record in records], [*SHAPES, BACKGROUND])
    assert [record["predicted_iou"] for record in records] == pytest.approx([0.95] * 3)


def test_the_toys_tiles_are_joined_on_the_command_line():
    Image.fromarray(SCENE).save("scene.png")
    line = "segment scene.png -o out --model toy.pth --format coco --points-per-side 8 --tile 96"
    assert CliRunner().invoke(app, line.split()).exit_code == 0
    masks = written()
    assert all(any(np.array_equal(mask, shape) for mask in masks) for shape in SHAPES)


def test_the_toy_is_checked_against_its_checkpoint():
    toy = freesam.load("toy.pth")
    report = freesam.check(toy, SCENE)
    assert report.passed and report.masks == 3 and report.mean_iou == 1 and report.embedding_error > 0
    assert (report.model.precision, report.worst_layers[0].name) == ("int8", "lift.0")
    toy.toy_encoder.lift[0].scales *= 0.1
    assert {"embedding_error", "mean_iou"} <= set(freesam.check(toy, SCENE).failures)


def test_the_toy_serves_the_page():
    client = client_of(freesam.load("toy.pth"))
    Image.fromarray(SCENE).save("scene.png")
    with open("scene.png", "rb") as file:
        key = client.post("/pictures", content=file.read()).json()["key"]
    assert (
        client.post(f"/pictures/{key}/mask", json={"points": [[30, 30, 1]]}).json()["area"] == SHAPES[0].sum()
    )


def test_what_is_only_for_sam_1_is_refused():
    with pytest.raises(freesam.FreesamError, match="asked for as vit_b, but it is a Toy"):
        freesam.segment({"scene": SCENE}, "masks", model="toy.pth", model_type="vit_b")
