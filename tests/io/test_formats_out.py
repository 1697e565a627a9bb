"""COCO, YOLO and label images, read back by the libraries that their users have."""

import csv
import io
import json
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from mask_records import ITEM, mask_sets, record, rendered
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from freesam import FreesamError
from freesam.jobs.rendering import whole_job_files
from freesam.jobs.work import Settings
from freesam.masks.polygons import to_polygons
from freesam.masks.records import Prompt

# pycocotools' own use of NumPy
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

EYE = np.eye(3, dtype=bool)
HEADER = {"categories": [{"id": 3, "name": "cat"}, {"id": 1, "name": "big\ndog"}]}


def whole(format, parts):
    files = whole_job_files(Settings(format), HEADER, lambda: iter(parts))
    return {name: "".join(pieces) for name, pieces in files}


def coco_of(parts):
    coco = COCO()
    coco.dataset = json.loads(whole("coco", parts)["annotations.json"])
    coco.createIndex()
    return coco


@pytest.mark.parametrize("polygons", [False, True])
@given(mask_sets())
def test_coco_gives_back_the_same_pixels(polygons, arrays):
    coco = coco_of([(ITEM, rendered(arrays, "coco", polygons=polygons).part)])
    for array, annotation in zip(arrays, coco.dataset["annotations"], strict=True):
        assert isinstance(annotation["segmentation"], list) == polygons
        np.testing.assert_array_equal(coco.annToMask(annotation), array)
        assert annotation["bbox"] == coco_mask.toBbox(coco.annToRLE(annotation)).tolist()
        assert annotation["area"] == array.sum()


@given(mask_sets())
def test_each_piece_is_one_polygon_around_its_area(arrays):
    for array in arrays:
        pieces = to_polygons(record(array).runs, len(array))
        areas = [cv2.contourArea(piece.astype(np.int32)) for piece in pieces]
        stats = cv2.connectedComponentsWithStats(array.astype(np.uint8), connectivity=4)[2]
        assert sorted(areas) == sorted(stats[1:, cv2.CC_STAT_AREA])


def test_a_rectangle_has_four_corners():
    (piece,) = to_polygons(record(np.pad(np.ones((2, 3), bool), 1)).runs, 4)
    assert piece.tolist() == [[1, 1], [4, 1], [4, 3], [1, 3]]


@pytest.mark.parametrize("polygons", [False, True])
def test_coco_scores_its_own_file_as_perfect(polygons):
    truth = coco_of([(ITEM, rendered([EYE, ~EYE], "coco", polygons=polygons).part)])
    evaluation = COCOeval(truth, truth.loadRes(json.loads(json.dumps(truth.dataset["annotations"]))), "segm")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


def test_coco_ids_are_kept_or_made_unique_when_merging():
    def part(*prompts):
        return rendered([record(EYE, prompt) for prompt in prompts], "coco", size=(3, 3)).part

    first = part(None, Prompt(id=7, category_id=1, score=0.0), Prompt(id="x\n"), Prompt(id=2**70))
    parts = [
        (replace(ITEM, image_id=5), first),
        (replace(ITEM, image_id=6), part()),
        (replace(ITEM, image_id=9, page=0), part(Prompt(id=7), Prompt(id=8))),
    ]
    data = coco_of(parts).dataset
    assert [image["id"] for image in data["images"]] == [5, 6, 9]
    assert data["images"][2] == {"id": 9, "file_name": "a.jpg", "page": 1, "width": 3, "height": 3}
    keys = "id", "prompt_id", "image_id", "category_id", "score"
    assert [tuple(map(one.get, keys)) for one in data["annotations"]] == [
        (9, None, 5, 3, 0.75),
        (7, None, 5, 1, 0.0),
        (10, "x\n", 5, 3, 0.75),
        (11, 2**70, 5, 3, 0.75),
        (12, 7, 9, 3, 0.75),
        (8, None, 9, 3, 0.75),
    ]


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_an_empty_mask_is_left_out_with_a_warning(format):
    outcome = rendered([EYE, record(EYE & False, Prompt(origin="row 4"))], format)
    alone = rendered([EYE], format)
    assert (outcome.summary, outcome.files, outcome.part) == ("1 mask", alone.files, alone.part)
    assert outcome.warnings == (f"{ITEM.path}: left out for being empty: mask 1 (row 4)",)


@given(mask_sets())
def test_a_yolo_line_gives_back_the_same_pixels(arrays):
    height, width = arrays[0].shape
    for array, line in zip(arrays, rendered(arrays, "yolo").files["a.txt"].splitlines(), strict=True):
        category, *shares = line.split()
        corners = np.array(shares, float).reshape(-1, 2)
        assert category == b"0" and corners.min() >= 0 and corners.max() <= 1
        rle = coco_mask.frPyObjects([(corners * (width, height)).ravel().tolist()], height, width)
        np.testing.assert_array_equal(coco_mask.decode(rle)[..., 0], array)


def test_yolo_classes_are_the_prompts_categories():
    prompt = Prompt(category_id=3)
    item = replace(ITEM, prompts=(prompt,))
    assert rendered([record(EYE, prompt)], "yolo").files["a.txt"].startswith(b"3 0.000000 ")
    assert rendered([], "yolo", size=(3, 3)).files == {"a.txt": b""}
    assert whole("yolo", [(item, "")]) == {"classes.txt": "0\nbig dog\n2\ncat\n"}
    assert list(whole("yolo", [(replace(item, name="Classes"), "")])) == ["classes.names"]
    assert whole("yolo", [(ITEM, "")]) == {}
    with pytest.raises(FreesamError, match="negative"):
        rendered([record(EYE, Prompt(category_id=-1))], "yolo")


@given(mask_sets())
def test_labels_have_smaller_masks_on_top(arrays):
    expected = np.zeros(arrays[0].shape, np.uint16)
    for index in sorted(range(len(arrays)), key=lambda i: (arrays[i].sum(), i), reverse=True):
        expected[arrays[index]] = index + 1
    outcome = rendered(arrays, "labels")
    np.testing.assert_array_equal(Image.open(io.BytesIO(outcome.files["a.png"])), expected, strict=True)
    assert bool(outcome.warnings) == (len(np.unique(expected)) < len(arrays))
    rows = csv.DictReader(outcome.files["a.csv"].decode().splitlines())
    assert [(row["id"], row["label"]) for row in rows] == [(str(i), str(i + 1)) for i in range(len(arrays))]


def test_labels_name_what_they_cannot_hold():
    assert rendered([EYE, EYE], "labels").warnings[0].endswith("hidden in the label image: mask 1")
    with pytest.raises(FreesamError, match="65,535"):
        rendered([record(EYE)] * 65_536, "labels")


GEO = [
    (33550, "d", 3, (0.5, 0.5, 0.0)),
    (33922, "d", 6, (0.0, 0.0, 0.0, 500000.1, 4e6, 0.0)),
    (34264, "d", 16, tuple(map(float, range(16)))),
    (34735, "H", 8, (1, 1, 0, 1, 1026, 34737, 9, 0)),
    (34736, "d", 1, 298.257223563),
    (34737, "s", 0, " Réseau|".encode()),
    (50844, "d", 92, tuple(map(float, range(92)))),
]


@pytest.mark.parametrize("byteorder", "<>")
def test_a_geotiffs_labels_keep_the_georeferencing_of_their_page(tmp_path, byteorder):
    path = tmp_path / "a.TIF"
    with tifffile.TiffWriter(path, byteorder=byteorder) as tiff:
        for tags in ([], [*GEO, (42113, "s", 0, "1")], [*GEO, (274, "H", 1, 3)]):
            tiff.write(np.zeros((3, 3), np.int16), extratags=tags, photometric="minisblack", metadata=None)
            tiff.write(np.zeros((2, 2), np.int16), subfiletype=1, metadata=None)  # an overview, not a page
    plain, placed, turned = (rendered([EYE], "labels", replace(ITEM, path=path, page=i)) for i in range(3))
    with tifffile.TiffFile(path) as source, tifffile.TiffFile(io.BytesIO(placed.files["a.tif"])) as result:
        np.testing.assert_array_equal(result.asarray(), EYE.astype(np.uint16), strict=True)
        was, now = source.pages[2].tags, result.pages[0].tags
        assert 42113 not in now and result.pages[0].compression == tifffile.COMPRESSION.ADOBE_DEFLATE
        for code, *_ in GEO:
            np.testing.assert_equal((now[code].count, now[code].value), (was[code].count, was[code].value))
    assert not plain.warnings and not placed.warnings
    assert turned.files == plain.files and "no georeferencing" in turned.warnings[0]


def test_tiff_labels_name_the_extra_that_they_need(monkeypatch):
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(FreesamError, match=r"freesam\[tiff\]"):
        rendered([EYE], "labels", replace(ITEM, path=ITEM.path.with_suffix(".tif")))


def test_another_kind_of_file_that_is_named_as_a_tiff_still_gets_labels(tmp_path):
    Image.new("L", (3, 3)).save(tmp_path / "a.tif", "PNG")
    outcome = rendered([EYE], "labels", replace(ITEM, path=tmp_path / "a.tif"))
    np.testing.assert_array_equal(Image.open(io.BytesIO(outcome.files["a.tif"])), EYE)
    assert "no georeferencing" in outcome.warnings[0]
