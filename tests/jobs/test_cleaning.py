"""Cleaning and filtering a job's masks, and simplifying their polygons."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from flat_scenes import BOXES, GREEN, PIXELS, RED, TOY
from job_cases import counts
from PIL import Image

import freesam

pytestmark = pytest.mark.usefixtures("toy")


def annotations(output="out", **options):
    Image.fromarray(PIXELS).save("a.png")
    (file,) = freesam.segment("a.png", output, format="coco", **TOY | options).files
    return json.loads(file.read_text())["annotations"]


def write_boxes(*scores):
    rows = [{"image": "a.png", "box": box, "score": one} for box, one in zip(BOXES, scores, strict=True)]
    Path("boxes.json").write_text(json.dumps(rows))


@pytest.mark.parametrize(
    ("options", "area"),
    [
        ({}, 1588),
        ({"min_mask_region_area": 5}, 1584),
        ({"min_mask_region_area": 17}, 1600),
        ({"keep_largest": True}, 1584),
    ],
)
def test_prompted_masks_are_cleaned(options, area):
    assert [one["area"] for one in annotations(box=BOXES, **options)] == [area, GREEN.sum()]


def test_poor_masks_are_filtered_out(caplog):
    assert len(annotations(box=BOXES, pred_iou_thresh=0.9)) == 2
    assert annotations("none", box=BOXES, pred_iou_thresh=0.96) == []
    assert caplog.messages == ["a.png: filtered out mask 0, mask 1"]


def test_weak_detections_are_skipped(caplog):
    write_boxes(0.49, 0.5)
    assert [one["score"] for one in annotations(prompts="boxes.json", min_score=0.5)] == [0.5]
    write_boxes(None, 0.1)
    assert [one["area"] for one in annotations(prompts="boxes.json", min_score=0.5)] == [RED.sum()]
    assert "kept for having no score: 1" in caplog.text
    write_boxes(0.9, 0.4)
    with pytest.raises(freesam.FreesamError, match=r"--min-score 50 is above every score in boxes\.json"):
        annotations("none", prompts="boxes.json", min_score=50)
    write_boxes(None, None)
    with pytest.raises(freesam.FreesamError, match=r"boxes\.json has none"):
        annotations(prompts="boxes.json", min_score=0.5)


@pytest.mark.parametrize(("most", "count"), [(None, 3), (0.5, 2), (1280, 1)])
def test_large_automatic_masks_are_left_out(most, count):
    areas = sorted(one["area"] for one in annotations(points_per_side=3, max_mask_area=most))
    assert areas == [GREEN.sum(), RED.sum(), (~RED & ~GREEN).sum()][:count]


def test_cleaning_is_a_setting_only_where_it_is_on():
    Image.fromarray(PIXELS).save("a.png")
    options = TOY | {"box": BOXES, "format": "yolo"}
    freesam.segment("a.png", "out", **options)
    assert counts(freesam.segment("a.png", "out", simplify=0, min_mask_region_area=0, **options)) == (0, 1, 0)
    with pytest.raises(freesam.FreesamError, match="keep_largest was null"):
        freesam.segment("a.png", "out", keep_largest=True, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"simplify": 1}, "--simplify needs polygons"),
        ({"simplify": float("nan"), "polygons": True}, "--simplify takes a number"),
        ({"min_score": 0.5}, "--min-score needs --prompts"),
        ({"max_mask_area": 9}, "only for automatic masks"),
        ({"min_mask_region_area": -1}, "--min-mask-region-area takes a whole number"),
        ({"val_fraction": 0.1}, "needs --format yolo-dataset"),
        ({"class_names": "a,b"}, "one name"),
        ({"class_names": "gone.txt"}, "cannot read"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(freesam.FreesamError, match=cause):
        annotations(box=BOXES, **options)
    assert not Path("out").exists()


def test_simplified_polygons_keep_their_holes_and_pieces():
    y, x = np.mgrid[:96, :96]
    distance = np.hypot(y - 48, x - 48)
    masks = {"a": [((distance < 40) & (distance > 20)) | (x + y == 0)]}
    options = {"images": {"a": PIXELS}, "format": "coco", "polygons": True, "simplify": 1}
    (file,) = freesam.write_masks(masks, "out", **options).files
    speck, ring = json.loads(file.read_text())["annotations"][0]["segmentation"]
    assert len(speck) == 8 and len(ring) < 140
    assert shapely.Polygon(np.reshape(ring, (-1, 2))).area == pytest.approx(masks["a"][0].sum(), rel=0.03)
