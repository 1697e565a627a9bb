import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from mask_records import ITEM, mask_sets, record, rendered
from PIL import Image
from pycocotools import mask as coco_mask

from freesam import FreesamError
from freesam.io.files import atomic_write, find_images
from freesam.io.outputs.overlay import draw_overlay
from freesam.masks.records import Prompt
from freesam.masks.rle import to_strings

EYE = np.eye(3, dtype=bool)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_masks_are_laid_out_as_by_segment_anything():
    outcome = rendered([EYE, record(EYE, points=())], "png", overlay=True)
    assert outcome.summary == "2 masks"
    assert list(outcome.files) == ["a/0.png", "a/1.png", "a/overlay.jpg", "a/metadata.csv"]
    lines = outcome.files["a/metadata.csv"].decode().splitlines()
    assert lines[1:] == ["0,3,0,0,2,2,1.0,1.5,0.75,0.5,0,0,3,3", "1,3,0,0,2,2,,,0.75,0.5,0,0,3,3"]
    row = next(csv.DictReader(lines))
    assert (row["point_input_y"], row["predicted_iou"], row["crop_box_h"]) == ("1.5", "0.75", "3")
    assert rendered([EYE], "png").summary == "1 mask"
    assert list(rendered([], "png", size=(3, 3)).files) == ["a/metadata.csv"]


@given(mask_sets())
def test_png_and_rle_hold_every_mask(arrays):
    arrays = [*arrays, ~arrays[-1]]
    files, records = rendered(arrays, "png").files, json.loads(rendered(arrays, "rle").files["a.json"])
    for index, array in enumerate(arrays):
        picture = Image.open(io.BytesIO(files[f"a/{index}.png"]))
        assert picture.mode == "L"
        np.testing.assert_array_equal(picture, array * 255)
        expected = coco_mask.encode(np.asfortranarray(array))
        assert records[index]["segmentation"] == expected | {"counts": expected["counts"].decode()}
    keys = "segmentation area bbox predicted_iou point_coords stability_score crop_box"
    assert " ".join(records[0]) == keys


def test_long_runs_are_spelt_as_by_pycocotools():
    limits = [(16 << 5 * digits) + step for digits in range(5) for step in (-1, 0, 1)]
    masks = [[0, 1, 1, 1 + limit, 1, 1, limit] for limit in limits] + [[400_000_000], limits]
    expected = [coco_mask.frPyObjects({"size": [sum(m), 1], "counts": m}, sum(m), 1)["counts"] for m in masks]
    assert [text.encode() for text in to_strings([np.array(mask) for mask in masks])] == expected


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@a", "\tx", "\rx", 'a,"b"\r\n;é'])
def test_a_prompt_files_text_stays_text(text):
    prompt = Prompt(id=text, category_id=-3, category=text, score=0.25, origin="row 1")
    files = rendered([record(EYE, prompt)], "png", replace(ITEM, prompts=(prompt,))).files
    header, row = csv.reader(io.StringIO(files["a/metadata.csv"].decode(), newline=""))
    shown = text if text[0] == "a" else f"'{text}"
    assert header[14:] == ["prompt_id", "category_id", "category", "score"]
    assert row[14:] == [shown, "-3", shown, "0.25"]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "a") as file:
        file.write_bytes(b"ne")
        raise KeyboardInterrupt
    assert names_in(tmp_path) == {"a"}
    assert (tmp_path / "a").read_bytes() == b"old"


def test_a_folder_stands_for_its_images(tmp_path, caplog):
    with pytest.raises(FreesamError, match="holds no images"):
        find_images([tmp_path])
    for name in ["b.PNG", "a.jpg", "._a.jpg", "notes.txt", "c.jfif", "d.dcm"]:
        (tmp_path / name).touch()
    assert find_images([tmp_path, tmp_path / "a.jpg"]) == [
        tmp_path / name for name in ("a.jpg", "b.PNG", "c.jfif")
    ]
    assert caplog.messages == [
        f"left out 1 image in a format that freesam does not read: {tmp_path / 'd.dcm'}"
    ]


@pytest.mark.parametrize("width", [400, 4096])
def test_the_overlay_shows_masks_and_prompts_in_their_places(width):
    image = np.zeros((width // 4, width, 3), np.uint8)
    mask = np.zeros(image.shape[:2], bool)
    mask[:, : width // 4] = True
    overlay = draw_overlay(image, [mask], [(width / 2, width / 8, 0)], [(width * 0.75, -1e12, 1e12, 1e12)])
    assert overlay.width == min(width, 2048)
    row = np.asarray(overlay)[overlay.height // 2]
    tinted, plain, point, box = (row[int(overlay.width * x)] for x in (0.1, 0.4, 0.5, 0.75))
    assert tinted[2] > 100 and not plain.any() and point[0] > 200 > point[1] and (box == 255).all()
    assert not image.any()


@pytest.mark.parametrize("size", [(40, 50), (37, 3001), (4999, 23)])
def test_the_overlay_of_a_masks_box_is_that_of_the_whole_mask(size):
    image, (height, width) = np.zeros((*size, 3), np.uint8), size
    arrays = np.zeros((4, *size), bool)
    arrays[0, height // 3 : height // 2, width // 3 : width // 2] = arrays[1, -9:, -9:] = arrays[2, 0, 0] = (
        True
    )
    whole = np.asarray(draw_overlay(image, list(arrays)))
    assert whole[-1, -1].any()
    np.testing.assert_array_equal(draw_overlay(image, [record(array) for array in arrays]), whole)
